"""Freed results and received buffers lend their memory to the next ones."""

import numpy as np

import farhand as fh
from farhand_core.memory.ownership import FIRST, is_writable
from farhand_core.memory.recycling import Recycler
from farhand_core.specs import TensorSpec
from farhand_server.hardware.devices import Device
from farhand_server.hardware.memory import Memory
from tests.support import W0

SHAPE, DTYPE, NBYTES = (256, 1024), np.dtype("float32"), 1 << 20


def recycler_of(capacity):
    recycler = Recycler(capacity)
    recycler.empty(SHAPE, DTYPE)
    assert recycler.nbytes == 0  # the size had not come before
    return recycler


def test_memory_is_reused_only_once_its_last_view_is_gone():
    recycler = recycler_of(8 * NBYTES)
    held = [recycler.empty(SHAPE, DTYPE)]
    address = held[0].ctypes.data
    assert is_writable(FIRST, held)
    view = held[0][5:].T[::2]
    assert not is_writable(FIRST, held)
    held[0] = recycler.empty(SHAPE, DTYPE)
    other = recycler.empty(SHAPE, DTYPE)
    assert address not in (held[0].ctypes.data, other.ctypes.data)
    del view
    assert recycler.empty((NBYTES,), np.dtype(bool)).ctypes.data == address


def test_recycled_zeros_are_zeros():
    recycler = recycler_of(8 * NBYTES)
    recycler.empty(SHAPE, DTYPE).fill(7)
    zeros = recycler.zeros(SHAPE, DTYPE)
    assert recycler.nbytes == 0 and not zeros.any()


def test_what_is_kept_is_bounded_and_expires():
    recycler = recycler_of(3 * NBYTES)
    arrays = [recycler.empty(SHAPE, DTYPE) for _ in range(5)]
    arrays.clear()
    recycler.age()
    assert recycler.nbytes == 3 * NBYTES
    recycler.empty(SHAPE, DTYPE)
    recycler.age()
    assert recycler.nbytes == NBYTES
    recycler.age()
    assert recycler.nbytes == 0


def test_what_is_kept_gives_way_at_the_memory_limit():
    memory = Memory(10 * NBYTES)
    memory.recycler = recycler = recycler_of(4 * NBYTES)
    arrays = [recycler.empty(SHAPE, DTYPE) for _ in range(4)]
    del arrays
    for wanted, left in (6, 4), (7, 3), (10, 0):
        with memory.reserved(wanted * NBYTES):
            assert recycler.nbytes == left * NBYTES


def device_of(limit):
    device = Device(None, Memory(limit))
    device.memory.recycler = recycler_of(8 * NBYTES)
    return device


def test_a_received_buffer_is_reused_only_when_free_and_by_its_own_session():
    device, spec = device_of(100 << 20), TensorSpec([8 << 20], "int8")
    recycler, mine, theirs = device.memory.recycler, object(), object()
    recycler.empty(spec.shape, spec.dtype)
    recycler.empty(spec.shape, spec.dtype).fill(9)  # a result, which may be anybody's
    array = device.allocate(spec, mine)
    assert not array.any()
    array[...] = 7
    view = array[5:][::2]
    del array
    held = device.allocate(spec, mine)
    assert not held.any()
    del view
    assert recycler.nbytes == 2 * spec.nbytes
    assert not device.allocate(spec, theirs).any()
    assert (recycler.empty(spec.shape, spec.dtype) == 9).all()
    assert (device.allocate(spec, mine) == 7).all()


def test_a_received_buffer_gives_way_to_small_tensors_too():
    device, spec = device_of(16 << 20), TensorSpec([15 << 20], "int8")
    memory, held = device.memory, []
    device.allocate(spec, "a session").fill(7)
    assert device.allocate(spec, "a session").all()
    assert (memory.used, memory.recycler.nbytes) == (0, spec.nbytes)
    for _ in range(64):
        held.append(memory.track(np.empty(32 << 10, "int8")))
        assert memory.used + memory.recycler.nbytes <= memory.limit


def test_recycled_results_can_be_spilled_and_overwritten(rig):
    rig.start(1, memory_limit=32 << 20)
    session = rig.connect()
    for turn in range(3):
        base = fh.full(SHAPE, turn, dtype=DTYPE, device=W0)
        results = [base + index for index in range(48)]
        results[0] += 100
        assert [float(x.min()) - turn for x in results] == [100, *range(1, 48)]
        assert session.stats(W0).spilled_bytes
        del results
