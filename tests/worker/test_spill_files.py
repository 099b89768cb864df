"""Buffers go to disk and come back, in this process, where a test can get at the files."""

import collections
import contextlib
import os
import resource
import shutil
import stat
import tempfile
import threading
import tracemalloc
from pickle import PickleBuffer

import numpy as np
import pytest

from farhand_core.errors import CorruptFileError, InvalidArgumentError, OutOfMemoryError
from farhand_core.memory.blocks import owns_memory
from farhand_core.memory.disks import is_in_memory
from farhand_core.specs import TensorSpec
from farhand_server.hardware.buffers import Account, LargeBuffer
from farhand_server.hardware.devices import Device
from farhand_server.hardware.disk import Disk
from farhand_server.hardware.memory import Memory, charge_to
from farhand_server.hardware.pages import Pages
from tests.support import wait_until

MIB = 1 << 20


@pytest.fixture
def memory(monkeypatch):
    """It spills only when it must, so that a test knows what is where."""
    monkeypatch.setattr(Memory, "_foresee", lambda *_: None)
    yield Memory(9 * MIB, disk=Disk())
    charge_to(Account())


@pytest.fixture
def files(monkeypatch):
    """A descriptor of each spill file that has been made."""
    opened, make = [], tempfile.TemporaryFile

    def spy(**options):
        file = make(**options)
        opened.append(os.dup(file.fileno()))
        return file

    monkeypatch.setattr(tempfile, "TemporaryFile", spy)
    yield opened
    for descriptor in opened:
        os.close(descriptor)


def values(seed, mebibytes=2):
    return np.random.default_rng(seed).random(mebibytes * MIB // 8)


def make(memory, seed, mebibytes=2):
    return memory.track(values(seed, mebibytes))


def on_disk(memory, arrays):
    return [i for i, array in enumerate(arrays) if memory._find(array).absent]


def test_a_file_is_nameless_private_and_written_again_only_after_a_change(memory, files):
    x = make(memory, 0)
    for _ in range(3):
        memory.spill()
        memory.load(x)
    (status,) = map(os.fstat, files)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)

    memory.spill()
    with memory.reserved(0, [x[-9000:]]):
        x[-9000:] = 7
    memory.spill()
    assert (len(files), memory.disk.files) == (2, 1)
    memory.load(x)
    assert (x[-9000:] == 7).all()
    assert (x[:-9000] == values(0)[:-9000]).all()
    del x
    assert (memory.used, memory.spilled, memory.disk.used) == (0, 0, 0)


def test_a_file_is_unmapped_before_the_memory_is_anybody_elses(memory, monkeypatch):
    held, map_zeros = [], Pages.map_zeros

    def spy(pages):
        held.append(tracemalloc.get_traced_memory()[0] // MIB)
        map_zeros(pages)

    monkeypatch.setattr(Pages, "map_zeros", spy)
    tracemalloc.start()
    try:
        for allocate in (np.ones, lambda n: np.ndarray(n, buffer=PickleBuffer(bytearray(8 * n)))):
            x = memory.track(allocate(4 * MIB // 8))
            memory.spill()
            assert owns_memory(x)
            assert x[1:][1:].base is x
            del x
    finally:
        tracemalloc.stop()
    assert held == [4, 4]


def test_a_view_reads_back_only_what_it_spans(memory):
    x = make(memory, 0, 8)
    memory.spill()
    memory.load_small([x[200_000:200_010]])
    assert MIB <= memory.used < 2 * MIB


@pytest.mark.parametrize("harm", [lambda f: os.pwrite(f, b"!!", MIB), lambda f: os.ftruncate(f, 9)])
def test_a_damaged_file_is_an_error_each_time_and_harms_nothing_else(memory, files, harm):
    x, y = make(memory, 0), make(memory, 1)
    memory.spill()
    harm(files[0])
    for read in [memory.load, lambda x: memory.check(x, 0, x.nbytes)] * 2:
        with pytest.raises(CorruptFileError, match="did not come back"):
            read(x)
    with pytest.raises(CorruptFileError), memory.reserved(MIB, [y, x]):
        pass
    assert memory.used + memory.spilled == 4 * MIB
    assert (y == values(1)).all()


def test_absent_sessions_go_first_then_what_the_queue_needs_last(memory):
    arrays = []
    here, away = Account(lambda: [arrays[0], arrays[2]]), Account()
    here.is_attached = True
    for seed, account in enumerate([here, here, here, away]):
        charge_to(account)
        arrays.append(make(memory, seed))
    assert (here.nbytes, away.nbytes) == (6 * MIB, 2 * MIB)
    for expected in ([3], [1, 3], [1, 2, 3], [0, 1, 2, 3]):
        memory.spill(1)
        assert on_disk(memory, arrays) == expected


def test_what_is_pinned_or_being_filled_stays(memory):
    arrays = [make(memory, 0), Device(None, memory).allocate(TensorSpec([4 * MIB], "uint8"), None)]
    with memory.reserved(0, [arrays[0][5:]]):
        memory.spill()
    assert on_disk(memory, arrays) == []
    memory.filled(arrays[1])
    memory.spill()
    assert on_disk(memory, arrays) == [0, 1]


def test_an_op_that_can_never_fit_spills_nothing(memory):
    x = make(memory, 0, 4)
    kept = make(memory, 1)
    with pytest.raises(OutOfMemoryError, match="must fit at once"), memory.reserved(6 * MIB, [x]):
        pass
    assert on_disk(memory, [x, kept]) == []


@contextlib.contextmanager
def nearly_full(monkeypatch):
    usage = collections.namedtuple("usage", "total used free")(100 << 30, 91 << 30, 9 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    yield "nearly full"


@contextlib.contextmanager
def writes_fail(monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, before[1]))
    try:
        yield "File too large"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("trouble", [nearly_full, writes_fail])
def test_a_full_disk_refuses_the_new_and_keeps_the_old_readable(memory, monkeypatch, trouble):
    arrays = [make(memory, seed) for seed in range(6)]
    with trouble(monkeypatch) as reason:
        with pytest.raises(OutOfMemoryError, match=reason):
            make(memory, 9)
        for seed, x in enumerate(arrays * 2):
            with memory.reserved(0, [x]):
                assert (x == values(seed % 6)).all()
    assert memory.disk.files == 2


def test_room_is_made_ahead_of_need():
    memory = Memory(9 * MIB, disk=Disk())
    arrays = [make(memory, seed) for seed in range(5)]
    wait_until(lambda: on_disk(memory, arrays) == [0, 1])


def test_threads_that_each_need_most_of_the_memory_take_turns_and_lose_no_write():
    memory, totals = Memory(9 * MIB, disk=Disk()), []

    def count():
        arrays = [memory.track(np.zeros(3 * MIB // 8)) for _ in range(2)]
        for x in arrays * 10:
            with memory.reserved(3 * MIB, [x]):
                x += 1
        totals.extend((x.min(), x.max()) for x in arrays)

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [(10, 10)] * 6
    assert memory.peak <= memory.limit


@pytest.mark.parametrize("step", ["start", "discard"])
def test_a_buffer_that_is_coming_or_going_gets_no_other_thread_refused(memory, monkeypatch, step):
    midway, over, original = threading.Event(), threading.Event(), getattr(LargeBuffer, step)

    def linger(*arguments):
        midway.set()
        wait_until(lambda: memory._waiting or over.is_set())
        original(*arguments)

    monkeypatch.setattr(LargeBuffer, step, linger)
    thread = threading.Thread(target=make, args=(memory, 0, 6))
    thread.start()
    midway.wait()
    try:
        with memory.reserved(6 * MIB):
            assert memory.peak <= memory.limit
    finally:
        over.set()
        thread.join()


def test_a_folder_in_memory_is_refused_or_passed_over(monkeypatch, tmp_path):
    if not is_in_memory("/dev/shm"):
        pytest.skip("this needs a tmpfs")
    with pytest.raises(InvalidArgumentError, match="not on a disk"):
        Disk("/dev/shm")
    with pytest.raises(InvalidArgumentError, match="can't spill to"):
        Disk(f"{__file__}/folder")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert not is_in_memory(Disk().folder)


def test_on_a_full_disk_spilling_takes_the_room_of_copies(tmp_path, monkeypatch):
    disk = Disk(str(tmp_path))
    disk.copied, disk.reclaim = 80, lambda: setattr(disk, "copied", 0)

    def has_room(folder, nbytes, margins=1):
        return disk.used + disk.copied + nbytes <= 100

    monkeypatch.setattr("farhand_server.hardware.disk.has_room", has_room)
    with disk.new_file(20, replaces=False):
        assert disk.copied
    with pytest.raises(OSError, match="nearly full"), disk.new_file(90, replaces=False):
        pass
    assert disk.copied, "their room would not have been enough"
    with disk.new_file(50, replaces=False):
        assert not disk.copied
