"""Ctrl-C at any moment: it ends any wait, and the session still works."""

import gc
import itertools
import os
import random
import signal
import sys
from functools import partial

import numpy as np
import pytest

import farhand as fh
from farhand._runtime import scope
from farhand_core import mutexes
from farhand_core.net.transport import Dialer
from tests.faults.rig import GRACE, HOUR, TOKEN, large, when_blocked, within
from tests.marks import slow
from tests.support import W0, W1, wait_until

BULK = large(1)


def check_works(session, x):
    assert (x + 1).to_device(W1).numpy().tolist() == [2, 3]
    assert np.array_equal(fh.asarray(BULK, device=W0).to_device(W1).numpy(), BULK)
    session.sync()


def check_holds_only(session, count):
    def held():
        gc.collect()
        return session.stats(W0).live_tensors + session.stats(W1).live_tensors

    wait_until(lambda: held() == count, explain=held)


def chain(session, x):
    for _ in range(3):
        x = x + 1
    return x.numpy()


def write(session, x):
    y = x + 0
    y += 1
    y[0] = 5


def use_new_signature(session, x, sizes=itertools.count(1)):  # noqa: B008
    fh.zeros(next(sizes), device=W0)


def connect_and_close(target):
    with fh.connect(target, token=TOKEN, keep_alive_secs=1):
        fh.ones(2, device=W0).numpy()


ACTIONS = {
    "chain": chain,
    "write": write,
    "new signature": use_new_signature,
    "upload": lambda session, x: fh.asarray(BULK, device=W0),
    "fetch": lambda session, x: fh.broadcast_to(x, (1 << 16, 2)).numpy(),
    "copy": lambda session, x: x.to_device(W1),
    "sync": lambda session, x: session.sync(),
    "cancel": lambda session, x: session.cancel(),
}


def interrupt_at(step, action):
    """Raises `KeyboardInterrupt` in `action` at the given one of the places where Python can.

    Those are where a function starts and where a built-in returns. Tells if there were that many.
    """
    steps, reached = itertools.count(), []

    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "<genexpr>":
            return  # closing one looks like a call, but Python handles no signal there
        if event in ("call", "c_return") and next(steps) == step:
            reached.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt

    gc.disable()  # or the finalizers of unrelated garbage would count
    try:
        sys.setprofile(profile)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        gc.enable()
    assert not reached, f"the interrupt at {reached[0]} was swallowed"
    return False


@pytest.mark.parametrize("name", ACTIONS)
def test_an_interrupt_at_each_step(shared, name):
    session = shared.connect()
    x = fh.asarray([1, 2], device=W0)
    check_works(session, x)
    ACTIONS[name](session, x)
    for step in itertools.count():
        if not interrupt_at(step, lambda: ACTIONS[name](session, x)):
            break
        assert (x + 1).to_device(W1).numpy().tolist() == [2, 3]
    assert step > 5
    check_works(session, x)
    check_holds_only(session, 1)


@pytest.mark.parametrize("write", [lambda x: x.__iadd__(1), lambda x: x.__setitem__(slice(1), 1)])
def test_no_read_goes_ahead_of_a_write_that_was_interrupted(shared, gate, write):
    shared.connect()
    write(fh.zeros(2, device=W0))
    xs, other = [fh.zeros(2, device=W0) for _ in range(200)], fh.zeros(2, device=W0)
    gate(other)
    gate.wait_until_reached()
    count = next(n for n, x in enumerate(xs) if not interrupt_at(n, partial(write, x)))
    when_blocked(gate.open)
    early = fh.fetch(xs[:count])
    np.testing.assert_array_equal(early, fh.stack(xs[:count]).numpy())
    assert np.any(early)


def test_a_session_that_is_interrupted_as_it_is_made_can_be_closed():
    def make():
        policies = {"copy_policy": "silent", "fetch_policy": "silent"}
        fh.Session(None, Dialer(), keep_alive_secs=1, synchronous=False, recover=True, **policies)

    before = len(scope.sessions)
    for step in itertools.count():
        was_interrupted = interrupt_at(step, make)
        for unclosed in scope.sessions[before:]:
            unclosed.close()
        assert len(scope.sessions) == before
        if not was_interrupted:
            break
    assert step > 5


def interrupt(action, press):
    """Repeats `action` until the Ctrl-C that `press()` arranges, as a SIGALRM, has ended it."""
    presses = []

    def handle(*_):
        presses.append(None)
        raise KeyboardInterrupt

    test_timeout, _ = signal.getitimer(signal.ITIMER_REAL)
    on_timeout = signal.signal(signal.SIGALRM, handle)
    gc.disable()  # Python drops an interrupt that lands in a finalizer, its own included
    try:
        with within(GRACE), pytest.raises(KeyboardInterrupt):
            press()
            while not presses:
                action()
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, test_timeout)
        signal.signal(signal.SIGALRM, on_timeout)


def interrupt_after(seconds, action):
    """The system's timer, unlike a thread, needs no GIL and so favours no moment."""
    interrupt(action, lambda: signal.setitimer(signal.ITIMER_REAL, seconds))


def interrupt_wait(action):
    """Another thread catches the signal, which a bare wait would never notice."""
    interrupt(action, lambda: when_blocked(lambda: signal.raise_signal(signal.SIGALRM)))


@pytest.mark.parametrize("kind", [mutexes.Lock, mutexes.RLock])
def test_an_interrupt_never_leaves_a_lock_held(kind):
    lock = kind()

    def hold():
        for _ in range(100):
            with lock:
                pass

    for _ in range(100):
        interrupt_after(1e-4, hold)
        with pytest.raises(RuntimeError):
            lock.release()


@pytest.mark.parametrize("rounds", [3, slow(150)])
def test_interrupts_at_random_moments(shared, rounds):
    session = shared.connect()
    x = fh.asarray([1, 2], device=W0)
    rng = random.Random(7)
    for _, action in itertools.product(range(rounds), ACTIONS.values()):
        interrupt_after(rng.uniform(1e-5, 0.01), lambda action=action: action(session, x))
        check_works(session, x)
    check_holds_only(session, 1)


@pytest.mark.parametrize("rounds", [10, slow(300)])
@pytest.mark.parametrize("kind", ["spec", "coordinator"])
def test_interrupts_while_connecting_and_closing(shared, kind, rounds):
    session = shared.connect()
    x = fh.asarray([1, 2], device=W0)
    target = shared.spec if kind == "spec" else shared.target
    rng = random.Random(8)
    for _ in range(rounds):
        interrupt_after(rng.uniform(1e-5, 0.03), lambda: connect_and_close(target))
        # As with a file, Python can be interrupted on its way into `with`, or out of it.
        for unclosed in scope.sessions[scope.sessions.index(session) + 1 :]:
            unclosed.close()
        check_works(session, x)
    wait_until(lambda: session.stats(W0).sessions == 1)


def test_interrupts_end_every_wait_for_a_busy_worker(shared, gate):
    session = shared.connect()
    x, count = fh.asarray([1, 2], device=W0), fh.asarray(0, device=W0)
    held = gate(fh.asarray(large(), device=W0))
    gate.wait_until_reached()
    for wait in [
        held.numpy,
        held[0].numpy,
        held.to_device(W1).numpy,
        lambda: fh.asarray(large(), device=W0),
        lambda: fh.nonzero(x),
        lambda: session.stats(W0),
        lambda: session.manager.set_or_update_server_def(shared.spec),
        session.sync,
    ]:
        interrupt_wait(wait)

    batches = x.device._link.batches
    while batches.has_room:
        interrupt_after(0.1, lambda: count.__iadd__(1))
    for _ in range(5):
        interrupt_wait(lambda: count.__iadd__(1))
    assert not batches.has_room

    gate.open()
    assert np.array_equal(held.numpy(), large())
    assert int(count) == int(count.to_device(W1)) > 0
    check_works(session, x)
    del held, wait
    check_holds_only(session, 2)


def test_an_interrupt_ends_a_close_that_waits_for_work(shared, gate):
    observer = shared.connect()
    session = shared.connect()
    gate(fh.ones(2, device=W0))
    gate.wait_until_reached()
    interrupt_wait(session.close)
    assert repr(session) == "<Session, closed>"
    wait_until(lambda: observer.stats(W0).sessions == 1)


@pytest.mark.parametrize("kind", ["spec", "coordinator"])
def test_an_interrupt_ends_a_connect_to_a_silent_address(rig, kind):
    silent = rig.relay()
    silent.partition()
    target = {"worker": [silent.address]} if kind == "spec" else silent.address
    interrupt_wait(lambda: fh.connect(target, timeout=HOUR))


def test_ctrl_c_in_a_terminal_spares_a_local_cluster(rig, gate):
    client = rig.script(
        f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        fh.connect(fh.LocalCluster(1, plugins=["tests.faults.plugin"]))
        held = fh.apply_op("gate", fh.ones(2, device=W0), folder={str(gate.folder)!r})
        try:
            print("waiting", flush=True)
            held.numpy()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        print(held.numpy())
        """,
        start_new_session=True,
    )
    assert client.stdout.readline() == "waiting\n"
    gate.wait_until_reached()
    with within(GRACE):
        os.killpg(client.pid, signal.SIGINT)
        assert client.stdout.readline() == "interrupted\n"
    gate.open()
    assert client.communicate() == ("[1. 1.]\n", "")
