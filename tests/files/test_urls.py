"""Servers as they really are: with no ranges, no ETags, signed URLs and limits on requests."""

import email.utils
import functools
import io
import json
import os
import time
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fsspec.asyn
import numpy as np
import pytest
import safetensors.numpy

import farhand as fh
from farhand.errors import FileError
from farhand_core.files import access, http, remote_files, retries, visits
from farhand_core.files.cache import BlockCache
from farhand_core.files.stores import Store
from tests.files.servers import serving
from tests.support import W0, wait_until

MIB = 1 << 20
ARRAY = np.arange(900_000, dtype=np.float32).reshape(900, 1000)
NOW = 1_800_000_000
date = functools.partial(email.utils.formatdate, usegmt=True)
POOR_MARKS = {
    "none": {},
    "a time": {"Last-Modified": date(0)},
    "a weak ETag": {"ETag": 'W/"1"'},
    "an ETag of this second": {"ETag": f'"{2**32:x}-9"', "Last-Modified": date(2**32)},
}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture(scope="module", autouse=True)
def _fsspec_threads():
    """Starts the threads that fsspec keeps for good, so that no test seems to leak them."""
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    fsspec.asyn.get_loop().set_default_executor(pool)


@pytest.fixture
def server(monkeypatch):
    """A server for this process to read from, as if it were a worker."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(access, "cache", BlockCache())
    monkeypatch.setattr(access, "_start_pruning", lambda: None)
    with serving() as server:
        server.load = lambda name, **options: fh.io.load(f"{server.url}/{name}", **options)
        yield server
    access._store.cache_clear()


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("marks", POOR_MARKS)
def test_a_change_that_the_headers_hide_is_seen(server, marks, has_ranges):
    server.marks, server.has_ranges = lambda data: POOR_MARKS[marks], has_ranges
    for array in (ARRAY, -ARRAY):
        server.files["/x.npy"] = npy(array)
        assert np.array_equal(server.load("x.npy").numpy(), array)


@pytest.mark.parametrize("marks", POOR_MARKS)
def test_a_change_that_the_headers_hide_gives_no_mixture(server, marks):
    server.marks, server.files["/x.npy"] = lambda data: POOR_MARKS[marks], npy(ARRAY)
    server.faults["GET"] += [None, lambda: server.files.update({"/x.npy": npy(-ARRAY)})]
    with pytest.raises(FileError, match="changed"):
        server.load("x.npy")


def test_a_large_read_without_etags_is_right_and_is_compared(server, monkeypatch):
    monkeypatch.setattr(remote_files, "_REQUEST_BYTES", MIB // 2)
    server.marks, server.files["/x.npy"] = lambda data: {}, npy(ARRAY)
    assert np.array_equal(server.load("x.npy").numpy(), ARRAY)
    server.faults["GET"] += [None, lambda: server.files.update({"/x.npy": npy(-ARRAY)})]
    with pytest.raises(FileError, match="changed"):
        server.load("x.npy")


def test_an_etag_of_a_second_that_is_over_is_trusted(server):
    server.marks = lambda data: {"ETag": f'"{10**9:x}-9"', "Last-Modified": date(10**9)}
    server.files["/x.npy"] = npy(ARRAY)
    server.load("x.npy"), server.load("x.npy")
    assert sum(server.sent) == len(npy(ARRAY))


def test_an_etag_whose_second_ends_during_a_load_is_no_change(server, monkeypatch):
    server.marks = lambda data: POOR_MARKS["an ETag of this second"]
    server.files["/x.npy"] = npy(ARRAY[:1])
    server.faults["GET"] += [lambda: monkeypatch.setattr(http, "_SETTLED_SECONDS", -(2**32))]
    assert server.load("x.npy").shape == (1, 1000)


def test_a_shard_that_changes_while_the_next_is_read_gives_no_mixture(server):
    def publish(value):
        for key in "ab":
            server.files[f"/{key}.safetensors"] = safetensors.numpy.save({key: np.full(3, value)})

    publish(1)
    files = {key: f"{key}.safetensors" for key in "ab"}
    server.files["/index.json"] = json.dumps({"weight_map": files}).encode()
    server.faults["HEAD"] += [None, None, lambda: publish(2)]
    with pytest.raises(FileError, match="changed"):
        server.load("index.json")
    assert [x.tolist() for x in server.load("index.json").values()] == [[2] * 3] * 2


@pytest.mark.parametrize("has_etags", [True, False])
@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_server_that_ignores_ranges_is_asked_once_for_each_call(server, name, has_etags):
    np.savez(archive := io.BytesIO(), x=ARRAY)
    server.files = {"/x.npy": npy(ARRAY), "/x.npz": archive.getvalue()}
    server.has_ranges = False
    if not has_etags:
        server.marks = lambda data: {}
    fh.io.describe(f"{server.url}/{name}")
    loaded = server.load(name)
    assert np.array_equal((loaded if name == "x.npy" else loaded["x"]).numpy(), ARRAY)
    assert len(server.sent) <= 2


def test_a_server_that_ignores_ranges_does_not_fill_the_memory(server):
    server.files["/x.npy"] = npy(np.arange(64 * MIB // 8))
    server.has_ranges, server.marks = False, lambda data: {}
    tracemalloc.start()
    try:
        assert server.load("x.npy", rows=slice(-1, None)).tolist() == [64 * MIB // 8 - 1]
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()


def test_a_whole_file_that_is_cut_off_is_asked_for_again_and_has_to_be_the_same(server):
    server.has_ranges, server.marks = False, lambda data: {}
    server.files["/x.npy"] = npy(ARRAY)
    server.faults["GET"] += ["cut"]
    assert np.array_equal(server.load("x.npy").numpy(), ARRAY)
    server.faults["GET"] += ["cut", lambda: server.files.update({"/x.npy": npy(-ARRAY)})]
    with pytest.raises(FileError, match="changed"):
        server.load("x.npy")


def test_a_server_that_tells_no_size(server):
    server.has_ranges, server.marks = False, lambda data: {"Content-Length": None}
    server.files["/x.npy"] = npy(ARRAY)
    assert np.array_equal(server.load("x.npy").numpy(), ARRAY)


def test_a_file_is_closed_if_its_load_never_comes(server, monkeypatch):
    closed = []
    monkeypatch.setattr(visits, "_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(remote_files.RemoteFile, "close", lambda file: closed.append(file.size))
    server.files["/x.npy"] = npy(1.0)
    with pytest.raises(IndexError, match="scalar"):
        server.load("x.npy", rows=slice(1))
    wait_until(lambda: closed)


@pytest.mark.parametrize("tensors", [1, 160])
def test_a_large_file_takes_few_requests(server, tensors):
    arrays = {f"t{n}": np.full(40 * MIB // tensors, n, np.uint8) for n in range(tensors)}
    server.files["/x.safetensors"] = data = safetensors.numpy.save(arrays)
    server.marks = lambda data: {"ETag": '"1"'}
    loaded = server.load("x.safetensors", keys=reversed(arrays))
    assert all(np.array_equal(loaded[key].numpy(), arrays[key]) for key in arrays)
    assert sum(server.sent) == len(data) and len(server.paths) <= 12


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the time that passes between attempts."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: NOW)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retries, "time", clock)
    return clock


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("as_date", [False, True])
def test_a_request_waits_as_long_as_retry_after_asks(server, clock, method, as_date):
    server.files["/x.npy"] = npy(ARRAY[:1])
    server.refusal_headers = {"Retry-After": date(time.time() + 300) if as_date else "300"}
    server.faults[method] += [429]
    assert server.load("x.npy").shape == (1, 1000)
    assert 270 < clock.now < 301 and len(server.paths) == 4


def test_a_wait_of_hours_is_an_error(server, clock):
    server.refusal_headers = {"Retry-After": "7200"}
    server.faults["HEAD"] += [503]
    with pytest.raises(FileError, match="503, and asks to wait 7200 s"):
        server.load("x.npy")
    assert clock.now == 0


def test_a_signed_url_is_sent_as_it_is_and_never_shown(server):
    name = "a%2Fb%7E.npy?key=c%2Fd/e%3A&file=f.txt&sig=secret"
    server.files[f"/{name}"] = npy(ARRAY[:2])
    server.redirects["/moved.npy"] = f"{server.url}/{name}"
    server.faults["HEAD"] += [403] * 9
    assert server.load(name).shape == server.load("moved.npy#part").shape == (2, 1000)
    with pytest.raises(FileNotFoundError) as caught:
        server.load("absent.npy?sig=secret")
    assert "secret" not in str(caught.value)


def test_a_checkpoint_is_restored_from_a_url_with_a_query(server, tmp_path):
    fh.Checkpoint(tmp_path, fh.Variable(3.0)).save(7)
    server.files = {f"/run/{path.name}?sig=a/b": path.read_bytes() for path in tmp_path.iterdir()}
    variable = fh.Variable(0.0)
    assert fh.Checkpoint(f"{server.url}/run?sig=a/b", variable).restore() == 7
    assert float(variable) == 3


def test_the_query_of_a_root_goes_with_each_request(server):
    server.files["/data/x.npy?sig=a%2Fb"] = npy(ARRAY[:2])
    root = f"{server.url}/data?sig=a%2Fb"
    with fh.LocalCluster(1, data_root=root) as cluster, fh.connect(cluster), fh.device(W0):
        assert fh.io.load("x.npy").shape == (2, 1000)
        with pytest.raises(ValueError, match="a query goes only with a whole HTTP URL"):
            fh.io.load("x.npy?download=true")


def test_a_worker_with_little_memory_keeps_a_small_cache(server):
    server.files["/x.npy"] = npy(ARRAY)
    cluster = fh.LocalCluster(1, data_root=server.url, memory_limit="16MiB")
    with cluster, fh.connect(cluster) as session:
        assert np.array_equal(fh.io.load("x.npy", device=W0).numpy(), ARRAY)
        assert 0 < session.stats(W0).cache_bytes <= 2 * MIB


class Hub(fsspec.AbstractFileSystem):
    """Like Hugging Face's, it keeps what it has listed, and knows a version only by `blob_id`."""

    protocol = "hub"
    content = b""
    listing = None

    def info(self, path):
        fresh = {"type": "file", "size": len(self.content), "blob_id": zlib.crc32(self.content)}
        self.listing = self.listing or fresh
        return self.listing

    def invalidate_cache(self, path):
        self.listing = None

    def cat_file(self, path, start, end):
        return self.content[start:end]


def test_a_file_system_that_keeps_its_listings_gives_no_old_or_mixed_file():
    fsspec.register_implementation("hub", Hub, clobber=True)
    store = Store("hub://user/model", BlockCache(block_size=2))
    for store.fs.content in (b"aaaa", b"bbbb"):
        with store.open("x") as file:
            assert file.read(0, 2) == store.fs.content[:2]
    with pytest.raises(FileError, match="changed"), store.open("x") as file:
        store.fs.content = b"cccc"
        file.read(0, 4)
