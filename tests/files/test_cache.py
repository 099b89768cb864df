"""The block cache on its own, with a clock and fetches that the test controls."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from farhand.errors import InternalError, OutOfRangeError
from farhand_core.files.cache import BlockCache
from tests.support import wait_until

DATA = bytes(range(100))


class File:
    def __init__(self, cache, name="a", data=DATA):
        self.cache, self.name, self.data = cache, name, data
        self.fetches = []
        self.before_fetch = lambda: None

    def read(self, offset, count):
        return self.cache.read(self.name, offset, count, self.fetch)

    def fetch(self, offset, count):
        self.fetches.append((offset, count))
        self.before_fetch()
        return self.data[offset : offset + count]


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_every_read_gives_the_files_bytes():
    file = File(BlockCache(16, 48))
    for offset in range(100):
        for count in range(60):
            assert file.read(offset, count) == DATA[offset : offset + count]
    assert file.cache.nbytes <= 48


def test_reads_fetch_whole_blocks_in_order_and_once():
    file = File(BlockCache(16, 100))
    assert file.read(50, 0) == b""
    file.read(10, 30)
    file.read(0, 48)
    assert file.fetches == [(0, 16), (16, 16), (32, 16)]
    assert (file.cache.hits, file.cache.misses, file.cache.nbytes) == (3, 3, 48)


@pytest.mark.parametrize("run", [16, 40, 64])
def test_every_read_in_runs_gives_the_files_bytes(run):
    file, rng = File(BlockCache(8, 80)), random.Random(0)
    for _ in range(2000):
        offset, count = rng.randrange(100), rng.randrange(50)
        assert file.cache.read("a", offset, count, file.fetch, run) == DATA[offset : offset + count]
        assert file.cache.nbytes <= 80


def test_a_fetch_takes_the_missing_neighbours_and_a_pass_reads_ever_further_ahead():
    file = File(BlockCache(4, 100))
    file.cache.read("a", 60, 1, file.fetch, 16)
    file.cache.read("a", 52, 30, file.fetch, 16)
    assert file.fetches == [(60, 4), (52, 8), (64, 16), (80, 16)]
    file.fetches.clear()
    for offset in range(48):
        file.cache.read("a", offset, 1, file.fetch, 16)
    assert file.fetches == [(0, 4), (4, 4), (8, 8), (16, 16), (32, 16)]


@pytest.mark.parametrize(("block_size", "max_bytes"), [(0, 100), (16, 0), (16, 19)])
def test_what_cannot_be_cached_goes_straight_to_the_fetcher(block_size, max_bytes):
    file = File(BlockCache(block_size, max_bytes))
    assert file.read(5, 20) == file.read(5, 20) == DATA[5:25]
    assert file.fetches == [(5, 20)] * 2


@pytest.mark.parametrize("offset", [100, 105, 112, 500])
def test_a_read_that_starts_past_the_end_is_out_of_range(offset):
    with pytest.raises(OutOfRangeError):
        File(BlockCache(16, 100)).read(offset, 1)


def test_a_short_block_before_a_cached_one_is_an_error():
    file = File(BlockCache(16, 100))
    file.read(32, 16)
    file.data = DATA[:10]
    with pytest.raises(InternalError):
        file.read(0, 16)
    assert file.read(0, 16) == DATA[:10]


def test_the_block_that_was_used_longest_ago_goes_first():
    file = File(BlockCache(16, 32))
    for offset in (0, 16, 0, 32, 0, 16):
        file.read(offset, 1)
    assert [offset for offset, _ in file.fetches] == [0, 16, 32, 16]


def test_the_budget_counts_actual_bytes():
    cache = BlockCache(16, 16)
    files = [File(cache, name, DATA[:4]) for name in "abcd"]
    for file in files * 2:
        file.read(0, 4)
    assert (cache.misses, cache.nbytes) == (4, 16)


def test_a_stale_block_drops_its_whole_file_and_hits_do_not_renew_it():
    file = File(BlockCache(16, 100, 10, clock := Clock()))
    file.read(0, 1)
    clock.now = 10
    file.read(0, 32)
    assert len(file.fetches) == 2
    clock.now = 10.5
    file.read(0, 32)
    assert len(file.fetches) == 4


@pytest.mark.parametrize(("staleness", "left"), [(10, 16), (0, 48)])
def test_pruning_drops_stale_files(staleness, left):
    cache = BlockCache(16, 100, staleness, clock := Clock())
    File(cache, "old").read(0, 1)
    clock.now = 8
    File(cache, "old").read(16, 1)
    File(cache, "new").read(0, 1)
    clock.now = 11
    cache.prune()
    assert cache.nbytes == left


def test_a_new_signature_drops_the_file_and_signatures_outlast_blocks():
    file = File(cache := BlockCache(16, 100))
    assert cache.validate("a", 1)
    file.read(0, 1)
    assert cache.validate("a", 1) and cache.nbytes == 16
    assert not cache.validate("a", 2) and cache.nbytes == 0
    file.read(0, 1)
    cache.remove("a")
    assert cache.nbytes == 0 and not cache.validate("a", 3)


@pytest.fixture
def held():
    """A file whose fetches wait for its `gate`, and a function that starts readers of one block."""
    file = File(BlockCache(16, 100))
    file.gate = threading.Event()
    file.before_fetch = file.gate.wait
    with ThreadPoolExecutor(8) as pool:

        def start_readers(count):
            reads = [pool.submit(file.read, 0, 4) for _ in range(count)]
            wait_until(lambda: len(file.cache._changed._waiters) == count - 1 and file.fetches)
            return reads

        yield file, start_readers
        file.gate.set()


def test_concurrent_readers_of_a_block_share_one_fetch(held):
    file, start_readers = held
    reads = start_readers(8)
    file.gate.set()
    assert [read.result() for read in reads] == [DATA[:4]] * 8
    assert (len(file.fetches), file.cache.hits) == (1, 7)


def test_different_blocks_are_fetched_side_by_side():
    file = File(BlockCache(16, 100))
    file.before_fetch = threading.Barrier(3, timeout=20).wait
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(file.read, [0, 16, 32], [1] * 3)) == [b"\0", b"\x10", b" "]


def test_an_error_is_not_cached_and_a_waiting_reader_tries_again(held):
    file, start_readers = held

    def fail_once():
        file.gate.wait()
        if len(file.fetches) == 1:
            raise ConnectionError

    file.before_fetch = fail_once
    reads = start_readers(4)
    file.gate.set()
    assert [read.result() for read in reads if not read.exception()] == [DATA[:4]] * 3
    assert len(file.fetches) == 2


def test_a_block_that_is_evicted_during_its_fetch_serves_its_readers_and_is_not_kept(held):
    file, start_readers = held
    reads = start_readers(3)
    file.cache.remove("a")
    file.gate.set()
    assert [read.result() for read in reads] == [DATA[:4]] * 3
    assert (len(file.fetches), file.cache.nbytes) == (1, 0)
