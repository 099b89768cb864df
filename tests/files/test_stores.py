"""Data roots at a URL: a real HTTP server, and moto's S3 behind one. All are on loopback."""

import contextlib
import functools
import io
import os
import pty
import re
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import botocore.session
import numpy as np
import pytest

import farhand as fh
from farhand._files import jobs
from farhand.errors import FileError
from farhand_core.files import origins
from farhand_core.files.cache import BlockCache
from farhand_core.files.stores import Store
from farhand_core.ops.files import BEGIN_SAVE
from tests.files.servers import serving
from tests.support import W0, free_port, wait_until

ARRAY = np.arange(900_000, dtype=np.float32).reshape(900, 1000)  # four blocks
BLOCK = 1 << 20


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.fixture(scope="module", autouse=True)
def _loopback_only():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@contextlib.contextmanager
def connected(server, root, put):
    with fh.LocalCluster(1, data_root=root) as cluster:
        yield SimpleNamespace(server=server, cluster=cluster, put=put)


@pytest.fixture(scope="module")
def http_root():
    with serving() as server:

        def put(name, data):
            server.files[f"/data/{name}"] = data

        with connected(server, f"{server.url}/data", put) as root:
            yield root


@pytest.fixture(scope="module")
def s3_root():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    client = botocore.session.Session().create_client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
    )

    def put(name, data):
        client.put_object(Bucket="bucket", Key=f"data/{name}", Body=data)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as moto:
        try:
            wait_until(is_up, 90)
            client.create_bucket(Bucket="bucket")
            with serving(port) as server, pytest.MonkeyPatch.context() as patch:
                patch.setenv("AWS_ENDPOINT_URL", server.url)
                patch.setenv("FSSPEC_S3_ENDPOINT_URL", server.url)
                with connected(server, "s3://bucket/data", put) as root:
                    yield root
        finally:
            moto.kill()
            client.close()


@contextlib.contextmanager
def using(root):
    root.server.reset()
    with fh.connect(root.cluster) as root.session, fh.device(W0):
        yield root


@pytest.fixture
def http(http_root):
    with using(http_root) as root:
        yield root


@pytest.fixture
def s3(s3_root):
    with using(s3_root) as root:
        yield root


@pytest.fixture(params=["http", "s3"])
def store(request, http_root, s3_root):
    with using(http_root if request.param == "http" else s3_root) as root:
        yield root


def test_a_second_pass_fetches_no_data(store):
    store.put("twice.npy", data := npy(ARRAY))
    before = store.session.stats(W0)
    assert np.array_equal(fh.io.load("twice.npy").numpy(), ARRAY)
    first = store.session.stats(W0)
    assert sum(store.server.sent) == len(data) == first.cache_bytes - before.cache_bytes
    assert first.cache_misses - before.cache_misses == 4

    assert np.array_equal(fh.io.load("twice.npy").numpy(), ARRAY)
    second = store.session.stats(W0)
    assert sum(store.server.sent) == len(data)
    assert (second.cache_misses, second.file_bytes_read) == (
        first.cache_misses,
        first.file_bytes_read,
    )
    assert second.cache_hits >= first.cache_hits + 4


def test_rows_fetch_only_their_blocks(store):
    store.put("rows.npy", npy(ARRAY))
    assert np.array_equal(fh.io.load("rows.npy", rows=slice(600, 610)).numpy(), ARRAY[600:610])
    assert store.server.sent == [BLOCK, BLOCK]


def test_a_changed_file_is_seen(store):
    for array in (ARRAY[:5], -ARRAY[:5], ARRAY[:3]):
        store.put("changes.npy", npy(array))
        assert np.array_equal(fh.io.load("changes.npy").numpy(), array)


def test_a_file_that_changes_during_a_load_gives_no_mixture(store):
    store.put("race.npy", npy(ARRAY))
    store.server.faults["GET"] += [None, lambda: store.put("race.npy", npy(-ARRAY))]
    with pytest.raises(FileError, match=r"race\.npy.*changed"):
        fh.io.load("race.npy")
    assert np.array_equal(fh.io.load("race.npy").numpy(), -ARRAY)


def test_readers_that_share_blocks_never_mix_two_versions(monkeypatch):
    monkeypatch.setattr(origins, "_EXACT_MARKS", ["created"])
    store = Store("memory://versions", BlockCache(block_size=2))
    store.fs.pipe("/versions/x", b"aaaa")
    with pytest.raises(FileError, match="changed"), store.open("x") as fetcher:
        fetcher.read(0, 2)
        with pytest.raises(FileError, match="changed"), store.open("x") as follower:
            store.fs.pipe("/versions/x", b"bbbb")
            fetcher.read(2, 2)
            assert follower.read(0, 4) == b"aabb"


def test_a_file_that_changes_and_changes_back_gives_no_mixture(store):
    store.put("back.npy", old := npy(ARRAY))
    store.server.faults["GET"] += [None, lambda: store.put("back.npy", npy(-ARRAY))]
    store.server.faults["HEAD"] += [None, lambda: store.put("back.npy", old)]
    with pytest.raises(FileError, match=r"back\.npy.*changed"):
        fh.io.load("back.npy")


def test_transient_errors_are_retried(store):
    store.put("flaky.npy", npy(ARRAY[:50]))
    store.server.faults.update(HEAD=[503], GET=[503, "cut"])
    assert np.array_equal(fh.io.load("flaky.npy").numpy(), ARRAY[:50])
    assert not any(store.server.faults.values())


def test_missing_and_truncated_files_are_named(store):
    with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
        fh.io.load("absent.npy")
    for name, data in (
        ("short.npy", npy(ARRAY[:2])[:-1]),
        ("short.npz", b"PK"),
        ("empty.npy", b""),
    ):
        store.put(name, data)
        with pytest.raises(OSError, match=name):
            fh.io.load(name)


def test_no_path_leaves_the_root(store):
    for path in ("../x.npy", "/x.npy", f"{store.server.url}/x.npy", "s3://other/x.npy"):
        with pytest.raises(ValueError, match="outside the worker's --data-root"):
            fh.io.load(path)
    assert store.server.paths == []
    with pytest.raises(FileNotFoundError):
        fh.io.load("%2e%2e/x.npy")
    assert all("data" in path and "%252e%252e" in path for path in store.server.paths)


def test_a_redirect_is_followed_only_within_the_root(http):
    http.put("real.npy", npy(ARRAY[:2]))
    http.server.files["/database.npy"] = npy(ARRAY[:2])
    http.server.redirects = {"/data/in.npy": "real.npy", "/data/out.npy": "../database.npy"}
    assert fh.io.load("in.npy").shape == (2, 1000)
    with pytest.raises(ValueError, match="outside the worker's --data-root"):
        fh.io.load("out.npy")
    assert "/database.npy" not in http.server.paths


def test_a_refusal_is_not_retried(http):
    http.put("down.npy", npy(ARRAY[:2]))
    http.server.faults["GET"] += [403]
    with pytest.raises(FileError, match=r"down\.npy.*answered 403"):
        fh.io.load("down.npy")


@pytest.mark.slow
def test_an_outage_ends_in_an_error(http):
    http.server.faults.update(HEAD=[503] * 50, GET=[503] * 50)
    with pytest.raises(FileError, match="answered 503, 5 times"):
        fh.io.load("down.npy")


def test_a_server_that_ignores_ranges(http):
    http.put("whole%20file.npy", npy(ARRAY))
    http.server.has_ranges = False
    assert np.array_equal(fh.io.load("whole file.npy", rows=slice(800, None)).numpy(), ARRAY[800:])


def test_http_is_read_only(http):
    with pytest.raises(NotImplementedError, match="not written"):
        fh.io.save("x.npy", fh.ones(1))


@pytest.mark.parametrize("name", ["saved.npz", "saved.safetensors"])
def test_saving_to_s3(s3, name):
    for scale in (1, 2):
        s3.server.faults["PUT"] += [503]
        fh.io.save(name, {"x": fh.asarray(ARRAY[:9]) * scale})
        assert np.array_equal(fh.io.load(name)["x"].numpy(), ARRAY[:9] * scale)


def test_a_failed_save_to_s3_leaves_the_old_file(s3):
    fh.io.save("old.safetensors", {"x": fh.ones(3)})
    with pytest.raises(ValueError):
        fh.io.save("old.safetensors", {"__metadata__": fh.ones(3)})
    s3.server.faults["PUT"] += [403]
    with pytest.raises(FileError, match=r"old\.safetensors"):
        fh.io.save("old.safetensors", {"y": fh.ones(3)})
    assert list(fh.io.load("old.safetensors")) == ["x"]


@pytest.mark.slow
def test_a_save_to_s3_in_several_parts(s3):
    fh.io.save("large.npy", fh.arange(16_000_000))
    assert fh.io.load("large.npy", rows=slice(-1, None)).numpy() == [15_999_999]


def test_a_mesh_saves_to_s3_and_loads_from_it(s3):
    with fh.Mesh("/job:worker", min_shard_bytes=0) as mesh:
        mesh._crew.tile_bytes = 400
        fh.io.save("tiles.safetensors", {"x": fh.arange(200)})
        assert fh.io.load("tiles.safetensors")["x"].tolist() == list(range(200))


def test_the_parts_of_an_upload_are_of_one_size(s3, monkeypatch):
    """Cloudflare R2 refuses any others."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.server.url)
    store = Store("s3://bucket/data", BlockCache())
    store.fs.default_block_size = 5 * BLOCK
    with store.create("parts") as file:
        for blocks in (3, 3, 4, 3):
            file.write(bytes(blocks * BLOCK))
    assert s3.server.uploads == [5 * BLOCK, 5 * BLOCK, 3 * BLOCK]


def test_a_manifest_that_reaches_s3_after_another_save_has_begun_is_refused(s3):
    slow = fh.Checkpoint("stalled", own := fh.Variable(1.0), keep=1)
    slow.save()
    with fh.connect(s3.cluster) as other:
        (device,) = other.devices()
        overtake = functools.partial(jobs.ask, BEGIN_SAVE, device, 7, folder="stalled")
        s3.server.reset()
        s3.server.faults["PUT"] += [None, None, overtake]  # its claim, tensors and manifest
        assert slow.save() == 2
    paths = " ".join(s3.server.paths)
    assert len(set(re.findall(r"step-2-\w+", paths))) == 2 and "farhand-lock" not in paths
    own.assign(0)
    assert (slow.restore(), float(own), slow.steps()) == (2, 1, [2])


def test_checkpoints_on_s3(s3):
    variable = fh.Variable(0.0)
    checkpoint = fh.Checkpoint("run", variable, keep=1)
    assert checkpoint.restore() is None
    for step in (1, 2):
        variable.assign(step)
        checkpoint.save()
    variable.assign(0)
    assert (checkpoint.restore(), float(variable)) == (2, 2.0)
    (first,) = {name for path in s3.server.paths for name in re.findall(r"step-1-.*tensors", path)}
    with pytest.raises(FileNotFoundError):
        fh.io.load(f"run/{first}")


def test_the_local_device_takes_a_url(http):
    http.put("own.npy", npy(ARRAY[:2]))
    script = f"import farhand as fh; print(fh.io.load('{http.server.url}/data/own.npy').shape)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("(2, 1000)\n", "")


def test_a_long_load_shows_its_progress_in_a_terminal(http, monkeypatch):
    http.put("%5Bslow%5D.npy", npy(ARRAY))
    outer, inner = pty.openpty()
    shown = []

    def watch():
        with contextlib.suppress(OSError):
            while data := os.read(outer, 4096):
                shown.append(data)

    def hold_until_shown():
        wait_until(lambda: b"/3.4 MiB" in b"".join(shown))

    watcher = threading.Thread(target=watch)
    watcher.start()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    http.server.faults["GET"] += [None, hold_until_shown]
    with open(inner, "w") as terminal, contextlib.redirect_stderr(terminal):
        fh.io.load("[slow].npy")
    watcher.join()
    os.close(outer)
    assert b"Loading '[slow].npy'" in b"".join(shown)


def test_a_long_load_shows_nothing_without_a_terminal(http, capsys):
    http.put("quiet.npy", npy(ARRAY))
    http.server.faults["GET"] += [None, lambda: time.sleep(0.8)]
    fh.io.load("quiet.npy")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["joint.zarr", "joint.nc"])
def test_a_mesh_saves_a_librarys_format_to_a_bucket(s3, name):
    mesh, values = fh.Mesh(s3.session.devices(), min_shard_bytes=0), np.arange(35.0).reshape(7, 5)
    fh.io.save(name, {"x": fh.asarray(values, device=mesh)})
    assert np.array_equal(fh.io.load(name, device=mesh)["x"].numpy(), values)
