"""Saving and restoring variables, and what survives a failure on the way."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

import farhand as fh
from farhand._files import shards
from farhand.errors import CorruptFileError, NotFoundError, WorkerLostError
from farhand_core.files import manifests
from tests.support import PS, W0, W1, wait_until

LOCAL = "/job:localhost"
HERE = Path(__file__).parent

Norm = namedtuple("Norm", "shift scale")


def model(first, second, fill=0.0):
    return {
        "layers": [fh.Variable(np.full((3, 2), fill), device=first)],
        "bias": fh.Variable(np.full(2, fill, np.float32), device=second),
        "count": fh.Variable(int(fill), device=first),
    }


def train(variables, optimizer, steps):
    weights = [variables["layers"][0], variables["bias"]]
    for _ in range(steps):
        optimizer.apply([fh.cos(each) for each in weights], weights)
        variables["count"].assign_add(1)


@pytest.mark.parametrize("places", [(W0, W1), (PS, PS), (W1, LOCAL), (LOCAL, LOCAL)])
def test_training_resumes_exactly_on_other_devices(session, folder, places):
    original, optimizer = model(W0, W1, 1.0), fh.optim.Adam(0.1)
    train(original, optimizer, 3)
    assert fh.Checkpoint(folder.name, original, optimizer=optimizer).save(3) == 3
    train(original, optimizer, 2)

    resumed, optimizer = model(*places), fh.optim.Adam(0.1)
    assert fh.Checkpoint(folder.name, resumed, optimizer=optimizer).restore() == 3
    train(resumed, optimizer, 2)
    np.testing.assert_equal(fh.fetch(resumed), fh.fetch(original))


def test_each_worker_writes_its_own_variables_as_safetensors(session, folder):
    fh.Checkpoint(folder.name, model(W0, W1), optimizer=fh.optim.SGD(0.1, 0.9)).save()
    files = [safetensors.numpy.load_file(path) for path in sorted(folder.glob("*.safetensors"))]
    assert list(map(set, files)) == [
        {"layers/0", "layers/0:velocity", "count"},
        {"bias", "bias:velocity"},
    ]


def test_every_dtype_and_a_local_variable_beside_a_workers(session, folder):
    dtypes = [fh.bfloat16, fh.complex128, fh.bool, fh.uint64, fh.float16]
    variables = [fh.Variable(fh.ones(3, dtype=dtype), device=W0) for dtype in dtypes]
    variables += [fh.Variable(np.ones((0, 2)), device=W0), fh.Variable(1)]
    checkpoint = fh.Checkpoint(folder.name, variables)
    checkpoint.save()
    for variable in variables:
        variable.assign(False)
    checkpoint.restore()
    assert all(np.all(array == 1) for array in fh.fetch(variables))


def test_it_keeps_the_last_few_and_touches_no_other_file(device, folder):
    (folder / "notes.safetensors").write_text("mine")
    variable = fh.Variable(0)
    checkpoint = fh.Checkpoint(folder.name, variable, keep=2)
    assert (checkpoint.restore(), checkpoint.steps()) == (None, [])
    for value, step in enumerate([None, None, 10, None, 10]):
        variable.assign(value)
        checkpoint.save(step)
    assert checkpoint.steps() == [11, 10]
    assert len(list(folder.iterdir())) == 4
    assert (checkpoint.restore(11), int(variable)) == (11, 3)
    assert (checkpoint.restore(), int(variable)) == (10, 4)
    with pytest.raises(NotFoundError, match=r"no step 2; its steps are \[11, 10\]"):
        checkpoint.restore(2)


def test_parallel_variables(session, folder):
    pair, swapped = fh.ParallelDevice([W0, W1]), fh.ParallelDevice([PS, W0])
    triple = fh.ParallelDevice([W0, W1, PS])
    saved = {
        "mirrored": fh.Variable(np.arange(3.0), device=pair),
        "sharded": fh.Variable(pair.pack([np.ones(2), np.full(3, 2.0)])),
        "plain": fh.Variable(5.0, device=W1),
    }
    fh.Checkpoint(folder.name, saved, optimizer=fh.optim.Adam()).save()

    def restored(name, variable):
        fh.Checkpoint(folder.name, {name: variable}, optimizer=fh.optim.Adam()).restore()
        is_parallel = isinstance(variable.device, fh.ParallelDevice)
        parts = variable.device.unpack(variable.read()) if is_parallel else [variable]
        return [part.numpy().tolist() for part in parts]

    uneven = fh.Variable(swapped.pack([np.zeros(2), np.zeros(3)]))
    assert restored("sharded", uneven) == [[1, 1], [2, 2, 2]]
    assert restored("mirrored", fh.Variable(np.zeros(3), device=triple)) == [[0, 1, 2]] * 3
    assert restored("mirrored", fh.Variable(np.zeros(3), device=PS)) == [[0, 1, 2]]
    assert restored("plain", fh.Variable(0.0, device=pair)) == [5, 5]
    with pytest.raises(ValueError, match="2 different values of 'sharded'"):
        restored("sharded", fh.Variable(np.zeros(2), device=triple))


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_file_is_named_and_no_variable_changes(session, folder, damage):
    checkpoint = fh.Checkpoint(folder.name, model(W0, W1, 1.0))
    checkpoint.save()
    checkpoint.save()
    (path,) = folder.glob("step-2-*-1.safetensors")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + (b"\1" if damage == "flip" else b""))
    if damage == "remove":
        path.unlink()
    checkpoint = fh.Checkpoint(folder.name, variables := model(W0, W1))
    with pytest.raises(OSError, match=rf"(?s){path.name}.*steps \[1\]"):
        checkpoint.restore()
    np.testing.assert_equal(fh.fetch(variables), fh.fetch(model(W0, W1)))
    assert checkpoint.restore(1) == int(variables["count"]) == 1


def test_a_damaged_or_newer_manifest_is_neither_used_nor_replaced(device, folder):
    checkpoint = fh.Checkpoint(folder.name, fh.Variable(1.0))
    checkpoint.save(5)
    text = (path := folder / "checkpoint.json").read_text()
    for changed, kind in [
        (text[:-20], CorruptFileError),
        (text.replace('"step":5', '"step":4'), CorruptFileError),
        (json.dumps(json.loads(text) | {"version": 3}), NotImplementedError),
    ]:
        path.write_text(changed)
        for action in (checkpoint.restore, checkpoint.save):
            with pytest.raises(kind, match=r"checkpoint\.json"):
                action()
        assert path.read_text() == changed and len(list(folder.iterdir())) == 2


def test_a_manifest_that_has_gone_is_not_taken_for_a_new_run(device, folder):
    checkpoint = fh.Checkpoint(folder.name, fh.Variable(1.0))
    checkpoint.save()
    (folder / "checkpoint.json").unlink()
    (shard,) = folder.iterdir()
    for action in (checkpoint.restore, checkpoint.save):
        with pytest.raises(FileNotFoundError, match=r"checkpoint\.json.*Put it back"):
            action()
    assert list(folder.iterdir()) == [shard]


def test_no_manifest_is_written_that_is_too_large_to_read(folder, monkeypatch):
    checkpoint = fh.Checkpoint(folder, fh.Variable(1.0), keep=None)
    checkpoint.save()
    monkeypatch.setattr(manifests, "MAX_BYTES", (folder / "checkpoint.json").stat().st_size)
    with pytest.raises(OSError, match="Keep fewer"):
        checkpoint.save()
    assert checkpoint.restore() == 1


def test_threads_that_save_at_once_take_turns(device, folder):
    checkpoints = [fh.Checkpoint(folder.name, fh.Variable(1.0), keep=1) for _ in range(12)]
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(fh.Checkpoint.save, checkpoints)) == list(range(1, 13))
    assert checkpoints[0].restore() == 12


def test_a_restore_that_a_save_overtakes_takes_the_new_checkpoint(folder, monkeypatch):
    saver = fh.Checkpoint(folder, trained := fh.Variable(1.0), keep=1)
    saver.save()
    reader = fh.Checkpoint(folder, evaluated := fh.Variable(0.0))

    def save_first(*arguments):
        monkeypatch.undo()
        trained.assign(2)
        saver.save()
        return shards.read(*arguments)

    monkeypatch.setattr(shards, "read", save_first)
    assert (reader.restore(), float(evaluated)) == (2, 2.0)


def test_a_stored_checkpoint_of_version_1_restores(session, folder):
    shutil.copytree(HERE / "checkpoint_version_1", folder, dirs_exist_ok=True)
    pair = fh.ParallelDevice([W0, W1])
    variables = {
        "layers": [fh.Variable(np.zeros((2, 2), np.float32), device=PS)],
        "phase": fh.Variable(0j, device=W0),
        "shards": fh.Variable(0, device=pair),
    }
    optimizer = fh.optim.SGD(0.5, 0.9)
    assert fh.Checkpoint(folder.name, variables, optimizer=optimizer).restore() == 7
    weights = variables["layers"][0]
    assert weights.numpy().tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert optimizer.state(weights)["velocity"].numpy().tolist() == [[1, 1], [1, 1]]
    assert complex(variables["phase"]) == 1 + 2j
    assert list(map(int, pair.unpack(variables["shards"].read()))) == [10, 20]


def test_stored_checkpoints_of_two_workers_with_adams_state_restore():
    variables = {
        "é/a:b": fh.Variable(np.zeros(2, np.float32)),
        "brain": fh.Variable(np.zeros(2, fh.bfloat16)),
        "half": fh.Variable(np.zeros(1, np.float16)),
        "mask": fh.Variable(np.zeros(2, bool)),
        "empty": fh.Variable(np.zeros((0, 3), np.int32)),
    }
    optimizer = fh.optim.Adam(0.5)
    checkpoint = fh.Checkpoint(HERE / "checkpoint_version_1_adam", variables, optimizer=optimizer)
    assert (checkpoint.steps(), checkpoint.restore()) == ([9, 4], 4)
    values = [variable.numpy().tolist() for variable in variables.values()]
    assert values == [[0.5, 2.5], [1.5, -2], [0.25], [True, False], []]
    state = optimizer.state(variables["é/a:b"])
    assert {name: slot.numpy().tolist() for name, slot in state.items()} == {
        "mean": pytest.approx([1, -1]),
        "square": pytest.approx([0.1, 0.1], rel=1e-4),
        "steps": 1,
    }
    assert (checkpoint.restore(9), variables["é/a:b"].numpy().tolist()) == (9, [1, 2])


def test_a_stored_checkpoint_of_version_2_restores():
    norm = Norm(shift=fh.Variable(0.0), scale=fh.Variable(np.zeros(2, np.float32)))
    optimizer = fh.optim.SGD(fh.Variable(1.0), 0.5)
    checkpoint = fh.Checkpoint(HERE / "checkpoint_version_2", {"norm": norm}, optimizer=optimizer)
    assert (checkpoint.steps(), checkpoint.restore()) == ([5, 6], 5)
    assert (norm.scale.numpy().tolist(), float(norm.shift)) == ([0.75, 1.75], 2.75)
    assert float(optimizer.state(norm.shift)["velocity"]) == 1
    assert float(optimizer.learning_rate) == 0.25
    stream = fh.random.default_rng(7)
    assert float(fh.random.normal()) == [float(stream.normal()) for _ in range(3)][-1]


def test_a_run_of_version_1_goes_on(folder):
    shutil.copytree(HERE / "checkpoint_version_1", folder, dirs_exist_ok=True)
    pair = fh.ParallelDevice([LOCAL, LOCAL])
    layers = namedtuple("Layers", "dense")(fh.Variable(np.zeros((2, 2), np.float32)))
    variables = {"layers": layers, "phase": fh.Variable(0j), "shards": fh.Variable(0, device=pair)}
    checkpoint = fh.Checkpoint(folder, variables, optimizer=fh.optim.SGD(0.5, 0.9), keep=2)
    assert (checkpoint.restore(), checkpoint.save(), checkpoint.restore(7)) == (7, 8, 7)
    assert layers.dense.numpy().tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert (checkpoint.save(), checkpoint.steps()) == (9, [8, 9])


def test_a_save_leaves_in_the_manifest_the_fields_that_it_does_not_know(folder):
    checkpoint = fh.Checkpoint(folder, fh.Variable(1.0))
    checkpoint.save()
    (entry,) = manifests.decode((path := folder / "checkpoint.json").read_bytes())
    entry = dataclasses.replace(entry, stored=json.loads(entry.line))
    entry.stored["later"] = entry.stored["variables"]["variable"][0]["later"] = [1]
    path.write_bytes(manifests.encode([entry]))
    checkpoint.save()
    assert json.loads(path.read_bytes())["checkpoints"][0] == entry.stored


def test_a_save_parses_only_the_checkpoints_that_are_new(folder, monkeypatch):
    checkpoint, parsed, parse = fh.Checkpoint(folder, fh.Variable(1.0), keep=None), [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **k: parsed.append(text) or parse(text, **k))
    lengths = []
    for _ in range(16):
        parsed.clear()
        checkpoint.save()
        lengths.append(sum(map(len, parsed)))
    assert lengths[-1] < 1.1 * lengths[5]
    path = folder / "checkpoint.json"
    path.write_text(json.dumps(parse(path.read_text()), indent=2))
    assert checkpoint.steps() == list(range(1, 17))


def test_more_names_than_fit_in_one_op(session, folder):
    variables = {f"{i}".ljust(50_000, "x"): fh.Variable(i, device=W0) for i in range(100)}
    checkpoint = fh.Checkpoint(folder.name, variables)
    checkpoint.save()
    for variable in variables.values():
        variable.assign(-1)
    checkpoint.restore()
    assert list(fh.fetch(variables).values()) == list(range(100))


@pytest.mark.slow
def test_more_variables_than_one_op_has_operands(session, folder):
    variables = [fh.Variable(i, device=W0) for i in range(70_000)]
    checkpoint = fh.Checkpoint(folder.name, variables)
    checkpoint.save()
    variables[-1].assign(0)
    assert (checkpoint.restore(), int(variables[-1])) == (1, 69_999)


def test_a_checkpoint_that_only_another_device_sees_is_not_missed(
    session, folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, saver, reader in [("there", W0, LOCAL), ("here", LOCAL, W0)]:
        path = f"{folder.name}/{name}"
        fh.Checkpoint(path, fh.Variable(7.0, device=saver)).save()
        variable = fh.Variable(0.0, device=reader)
        with pytest.raises(NotFoundError, match=r"finds step 1 there.*device="):
            fh.Checkpoint(path, variable).restore()
        assert fh.Checkpoint(path, variable, device=reader).restore() is None
    variable = fh.Variable(0.0)
    assert fh.Checkpoint(f"{folder.name}/there", variable, device=W1).restore() == 1
    assert float(variable) == 7


def test_variables_that_do_not_fit(folder):
    fh.Checkpoint(folder, {"a": fh.Variable([1.0])}).save()
    with pytest.raises(NotFoundError, match="no variable 'b'"):
        fh.Checkpoint(folder, {"b": fh.Variable([1.0])}).restore()
    for value in ([1.0, 2.0], [1]):
        with pytest.raises(ValueError, match=r"'a' as TensorSpec\(\(1,\), float64\)"):
            fh.Checkpoint(folder, {"a": fh.Variable(value)}).restore()
    with pytest.raises(TypeError, match="'a/0' is a float"):
        fh.Checkpoint(folder, {"a": [1.0]})
    with pytest.raises(TypeError, match="can't be written to"):
        fh.Checkpoint(folder, fh.broadcast_to(fh.ones(1), (2,)))
    with pytest.raises(ValueError, match="both named 'a/b'"):
        fh.Checkpoint(folder, {"a/b": fh.Variable(1), "a": {"b": fh.Variable(1)}})
    with pytest.raises(TypeError, match="optimizer is one of"):
        fh.Checkpoint(folder, fh.Variable(1.0), optimizer="adam")
    with pytest.raises(ValueError, match="keep is 1 or more"):
        fh.Checkpoint(folder, fh.Variable(1), keep=0)


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    command = [sys.executable, "-P", HERE / "kill_at_each_step.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    steps = result.stdout.split()
    assert steps == sorted(steps) and steps.count("1") > 20 and steps.count("2") > 2


@pytest.mark.slow
def test_a_disk_that_is_really_full_leaves_the_previous_checkpoint(tmp_path):
    script = 'mount -t tmpfs -o size=1m small "$0" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this needs a mount namespace")
    command = [*mounted, sys.executable, "-P", HERE / "fill_the_disk.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {"tensors", "manifest", "saved"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sets another process's limits")
@pytest.mark.parametrize(("task", "room"), [(W1, 1000), (W0, 300)], ids=["shard", "manifest"])
def test_a_disk_with_no_room_leaves_the_previous_checkpoint(session, cluster, folder, task, room):
    variables = [fh.Variable(1.0, device=W0), fh.Variable(np.ones(1000), device=W1)]
    checkpoint = fh.Checkpoint(folder.name, variables, keep=1)
    checkpoint.save()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    variables[0].assign(2)
    worker = psutil.Process(cluster.pid(task))
    limits = worker.rlimit(psutil.RLIMIT_FSIZE)
    worker.rlimit(psutil.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{folder.name}/.*too large"):
            checkpoint.save()
    finally:
        worker.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert (checkpoint.restore(), float(variables[0])) == (1, 1.0)


@pytest.mark.final_losses
def test_a_worker_that_dies_during_a_save(tmp_path):
    with fh.LocalCluster(2, data_root=tmp_path) as cluster, fh.connect(cluster):
        checkpoint = fh.Checkpoint("run", variables := model(W0, W1, 1.0), keep=1)
        checkpoint.save()
        variables["count"].assign(2)
        os.kill(cluster.pid(W1), signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(checkpoint.save)
            try:
                wait_until(lambda: list(tmp_path.glob("run/step-2-*")))
            finally:
                os.kill(cluster.pid(W1), signal.SIGKILL)
            with pytest.raises(WorkerLostError):
                saving.result()
        variables = model(W0, W0)
        assert fh.Checkpoint("run", variables).restore() == 1
        np.testing.assert_equal(fh.fetch(variables), fh.fetch(model(W0, W0, 1.0)))


def test_workers_without_shared_storage_commit_nothing(tmp_path):
    with contextlib.ExitStack() as stack:
        spec = {}
        for job in ("a", "b"):
            (tmp_path / job).mkdir()
            cluster = fh.LocalCluster(
                {job: 1}, data_root=tmp_path / job, token="a-token-that-both-clusters-share"
            )
            (address,) = stack.enter_context(cluster).spec.tasks.values()
            spec[job] = [str(address)]
        stack.enter_context(fh.connect(spec, token="a-token-that-both-clusters-share"))
        checkpoint = fh.Checkpoint("run", model("/job:a", "/job:b"))
        with pytest.raises(FileNotFoundError, match="same storage"):
            checkpoint.save()
        assert checkpoint.steps() == []
