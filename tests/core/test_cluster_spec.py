"""Cluster specs as people write them, and the parsers of specs, names and addresses."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import farhand as fh
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import FarhandError, InvalidArgumentError
from farhand_core.names import DeviceName, TaskName
from farhand_core.net.addresses import Address
from tests.support import W1, free_port

JOBS = {"ps": {3: "[::1]:7003"}, "worker": ["a:7001", "10.0.0.2:7002"]}

FILES = {
    "json": """{
  "worker": [" a:7001 ", "10.0.0.2:7002"],
  "ps ": {"3": "[::1]:7003"}
}
""",
    "yaml": """# The cluster
worker:
  - a:7001
  - 10.0.0.2:7002
ps:
  3: "[::1]:7003"
""",
    "toml": """# The cluster
worker = ["a:7001", "10.0.0.2:7002 "]

[ps]
3 = "[::1]:7003"
""",
}

fuzz = settings(deadline=None, derandomize=True)


def test_tasks_are_sorted_and_the_spec_is_immutable():
    source = {"worker": {"10": "c:1", 2: "b:1"}, "chief": ["grpc://a:1"], "idle": []}
    spec = ClusterSpec(source)
    source["chief"].append("d:1")
    assert list(spec.tasks.items()) == [
        (TaskName("chief", 0, 0), Address("a", 1)),
        (TaskName("worker", 0, 2), Address("b", 1)),
        (TaskName("worker", 0, 10), Address("c", 1)),
    ]
    assert spec.jobs == ("chief", "worker")
    assert repr(spec) == "ClusterSpec({'chief': ['a:1'], 'worker': {2: 'b:1', 10: 'c:1'}})"
    assert {spec, ClusterSpec(spec), ClusterSpec(spec.as_dict())} == {spec}
    assert spec != ClusterSpec(JOBS)
    with pytest.raises(TypeError):
        spec.tasks[TaskName("x", 0, 0)] = Address("x", 1)


def test_tf_config_is_read_with_an_evaluator_that_runs_no_server(monkeypatch):
    config = {"cluster": JOBS, "task": {"type": "evaluator", "index": 0}, "environment": "cloud"}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    spec = ClusterSpec.from_environment()
    assert spec == ClusterSpec(config) == ClusterSpec(JOBS)
    assert spec.current_task == TaskName("evaluator", 0, 0)


@pytest.mark.parametrize("text", ["", " ", "{}", '{"cluster": {}}', '{"task": {"type": "chief"}}'])
def test_tf_config_without_a_cluster_is_no_spec(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    assert ClusterSpec.from_environment() is None


@pytest.mark.final_losses
@pytest.mark.parametrize("job", ["chief", "evaluator"])
def test_a_chief_or_an_evaluator_need_run_no_daemon(cluster, job):
    jobs = cluster.spec.as_dict() | {job: [f"127.0.0.1:{free_port()}"]}
    with fh.connect({"cluster": jobs}, token=cluster.token) as session:
        assert fh.ones(2, device=W1).tolist() == [1, 1]
        assert len(session.devices()) == len(cluster.spec.tasks)
        with pytest.raises(fh.errors.WorkerLostError, match=job):
            fh.ones(2, device=f"/job:{job}")


def test_a_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    (tmp_path / "cluster").write_text(json.dumps(JOBS))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ClusterSpec.from_file("~/cluster") == ClusterSpec(JOBS)


def test_a_broken_tf_config_is_named(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{'cluster': {}}")
    with pytest.raises(InvalidArgumentError, match=r"in TF_CONFIG: not valid JSON.*column 2"):
        ClusterSpec.from_environment()


@pytest.mark.parametrize("tasks", [["a:1"], {"0": "a:1"}])
def test_a_job_may_be_called_cluster(tasks):
    assert ClusterSpec({"cluster": tasks}).as_dict() == {"cluster": ["a:1"]}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "  \n\n"])
def test_files_are_read_as_editors_save_them(tmp_path, kind, encoding, line_end):
    path = tmp_path / f"spec.{kind.upper()}"
    path.write_bytes(FILES[kind].replace("\n", line_end).encode(encoding))
    assert ClusterSpec.from_file(path).as_dict() == JOBS


def test_yaml_scalars_stay_as_written(tmp_path):
    (tmp_path / "spec.yml").write_text("no:\n  010: 10:22\n")
    assert ClusterSpec.from_file(tmp_path / "spec.yml").as_dict() == {"no": {10: "10:22"}}


@pytest.mark.parametrize(
    ("mapping", "text"),
    [
        ({"worker": "a:1"}, "job 'worker' needs a list"),
        ({"worker": {"a:1", "b:1"}}, "job 'worker' needs a list"),
        ({"worker": ["a"]}, "job 'worker', task 0: 'a' is not an address"),
        ({"worker": ["::1:7001"]}, r"'\[::1\]:port' for IPv6"),
        ({"worker": ["a:1", None]}, "task 1: None is not"),
        ({"worker": ["a:0"]}, "needs the port"),
        ({"worker": {"first": "a:1"}}, "the key 'first' is not a task number"),
        ({"worker": {-1: "a:1"}}, "the key -1 is not"),
        ({"worker": {True: "a:1"}}, "the key True is not"),
        ({"worker": {1: "a:1", "01": "b:1"}}, "the key '01' gives task 1 twice"),
        ({"worker": ["a:1"], " worker": ["b:1"]}, "the key 'worker' appears twice"),
        ({"worker": ["a:1"], "ps": ["A:1"]}, "/job:ps.* and /job:worker.* the same address"),
        ({"my job": ["a:1"]}, "'my job' is not a job name"),
        ({"cluster": JOBS, "task": {"type": "Worker"}}, "the type 'Worker', but the jobs are"),
        ({"cluster": JOBS, "task": {"type": "worker", "index": 9}}, "the index 9, but job"),
        ({"cluster": JOBS, "task": "worker"}, "'task' should be like"),
        ({"cluster": JOBS, "evaluator": ["e:1"]}, "'evaluator' is beside 'cluster'"),
    ],
)
def test_anything_ambiguous_names_the_key(mapping, text):
    with pytest.raises(InvalidArgumentError, match=text):
        ClusterSpec(mapping)


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("s.json", '{"w": ["a:1"], "w": ["b:1"]}', "the key 'w' appears twice"),
        ("s.json", '{"w": {"0": "a:1", "0": "b:1"}}', "the key '0' appears twice"),
        ("s.yaml", "w: [a:1]\nw: [b:1]\n", "the key 'w' appears twice"),
        ("s.toml", 'w = ["a:1"]\nw = ["b:1"]\n', "line 2.*'w = "),
        ("s.yaml", "w:\n  - [::1]:7001\n", "not valid YAML.*line 2.*quotes"),
        ("s.yaml", "- a:1", "maps jobs to addresses"),
        ("s.toml", "", "no tasks"),
        ("s.json", '{"w": ["a:1",]}', "line 1 column 1[34].*near .*a:1"),
        ("s.json", "[" * 100_000, "(recursion|Stack overflow)"),
        ("s.json", None, "No such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, text):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(InvalidArgumentError, match=f"{name}: .*{text}"):
        ClusterSpec.from_file(tmp_path / name)


def spliced(*pieces):
    """Text that is close enough to valid to get past a parser's first check."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


words = st.sampled_from(["cluster", "task", "type", "index", "w", "0", " 1", "a:1", "[::1]:2"])
scalars = words | st.text(max_size=4) | st.integers() | st.floats() | st.booleans() | st.none()
trees = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words | scalars, inner, max_size=3),
    max_leaves=8,
)


@fuzz
@given(trees)
def test_fuzz_any_structure_is_a_spec_or_a_clear_error(tree):
    with contextlib.suppress(FarhandError):
        spec = ClusterSpec(tree)
        assert ClusterSpec(spec.as_dict()) == spec


@fuzz
@given(st.sampled_from(list(FILES)), st.integers(0, 90), st.integers(0, 3), st.data())
def test_fuzz_any_damaged_file_is_a_spec_or_a_clear_error(tmp_path_factory, kind, at, cut, data):
    noise = data.draw(st.binary(max_size=3) | spliced(*"&*!?[]{}:-\n'\"=.").map(str.encode))
    content = FILES[kind].encode()
    path = tmp_path_factory.getbasetemp() / f"fuzz.{kind}"
    path.write_bytes(content[:at] + noise + content[at + cut :])
    try:
        spec = ClusterSpec.from_file(path)
    except InvalidArgumentError as error:
        assert path.name in str(error)
    else:
        assert ClusterSpec(spec.as_dict()) == spec


@fuzz
@given(spliced("/", "/job:", "/task:", "/replica:", "/device:", "/cpu:", "gpu", "w", "1", "*", ":"))
def test_fuzz_any_device_name_round_trips_or_is_named_in_an_error(text):
    try:
        name = DeviceName.parse(text)
    except InvalidArgumentError as error:
        assert repr(text) in str(error)
    else:
        assert DeviceName.parse(str(name)) == name


@fuzz
@given(spliced("[", "]", "::", ":", "1", "65536", "host", ".", "[::1]", ":80", "%", " "))
def test_fuzz_any_address_round_trips_or_is_named_in_an_error(text):
    try:
        address = Address.parse(text)
    except InvalidArgumentError as error:
        assert repr(text) in str(error)
    else:
        assert Address.parse(str(address)) == address
        assert 0 <= address.port <= 65535
