"""How much memory a device's tensors hold, how much they may, and what gives way when full."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from numpy import ndarray

from farhand_core.dtypes import Array
from farhand_core.errors import OutOfMemoryError
from farhand_core.memory.blocks import owns_memory
from farhand_core.memory.sizes import format_size
from farhand_core.net.waits import get_within
from farhand_core.ops.base.cells import SMALL_BYTES, Cell
from farhand_core.ops.slices import MAX_SIZE
from farhand_server.hardware.buffers import Account, Buffer, LargeBuffer
from farhand_server.hardware.disk import Disk
from farhand_server.hardware.residence import Residence, now

_LEAST_SHARE = 1 / 32  # of the limit is spilled at a time, since choosing means sorting
_AHEAD_SHARE = 1 / 4  # and at most this is cleared, or read, ahead of need
_PATIENCE_SECONDS = 30.0  # for room that another session's op has for now
_PASSING_SECONDS = 3.0  # and for room that is held in passing
_PAUSE_SECONDS = 0.002
_IDLE_SECONDS = 0.5  # after which the thread that works ahead ends

Result = TypeVar("Result")


NOBODY = Account()
"""Is charged by the threads that work for no session."""


class _Thread(threading.local):
    account = NOBODY
    may_overdraw = False
    interlude: Callable[[], object] = bool
    reservation: Reservation | None = None
    make_way: Callable[[], bool] | None = None


this_thread = _Thread()


def charge_to(account: Account) -> None:
    """Says which session the calling thread works for."""
    this_thread.account = account


def before_large_ops(interlude: Callable[[], object]) -> None:
    """Gives the calling thread something to do before each kernel that may take long."""
    this_thread.interlude = interlude


def before_refusing(make_way: Callable[[], bool]) -> None:
    """Gives the calling thread a last resort, which tells whether it may have freed anything."""
    this_thread.make_way = make_way


@contextlib.contextmanager
def overdrawing() -> Iterator[None]:
    """Has the calling thread pass a limit rather than fail, in work for which it has found room."""
    this_thread.may_overdraw = True
    try:
        yield
    finally:
        this_thread.may_overdraw = False


class Memory(Residence):
    """Counts each buffer once, from when a tensor first uses it until NumPy frees it.

    Every session's thread changes the counts without a lock. That is safe because CPython never
    switches threads within an augmented assignment of two ints to a plain attribute.

    Attributes:
        ration: The most that one session may hold, or 0.
        rivals: Takes a session and the limit, and tells who else is to blame for a refusal.
    """

    ration = 0

    def __init__(
        self, limit: int, remedy: str = "raise --memory-limit", disk: Disk | None = None
    ) -> None:
        super().__init__(limit, disk or Disk(limit=0))
        self.rivals: Callable[[Account, int], str] = lambda account, limit: ""
        self._remedy = remedy
        self._buffers: dict[int, Buffer] = {}
        self._on_free = self._freed  # bound once, not for every op
        self._reservations: set[Reservation] = set()
        self._arriving: set[int] = set()  # the threads that have a large buffer half recorded
        self._ended = 0  # how many reservations, arrivals and large buffers have
        self._waiting: set[int] = set()  # the threads that want room
        self._passing = 0  # how many holds are `in_passing`
        self._foreseen: SimpleQueue[int] = SimpleQueue()
        self._working_ahead = threading.Lock()

    def track(self, array: Array, is_due: bool = False) -> Array:
        """Counts the buffer under `array`. Unless it `is_due`, raises if that is one too many."""
        owner = array.base
        if owner is None or type(owner) is not type(array):
            owner = array
        key = id(owner)
        if key in self._buffers:
            return array
        nbytes = owner.nbytes
        if nbytes > SMALL_BYTES:
            self._track_large(owner, is_due)
            return array
        if self.used + nbytes <= self._mark:
            self.used += nbytes
        else:
            self._let_in(nbytes, is_due)
        buffer = self._buffers[key] = Buffer(owner, self._on_free)
        buffer.key = key
        buffer.nbytes = nbytes
        return array

    def could_hold(self, nbytes: int) -> bool:
        """Tells whether the limits leave that much to this thread, in memory and on disk."""
        return self.used + self.spilled + nbytes <= self.limit + self.disk.limit

    def reserved(self, nbytes: int, operands: Sequence[Any] = ()) -> Reservation:
        """Holds room for what a kernel allocates, and keeps its operands in memory meanwhile.

        Entering it raises if they don't fit. It adds no reference to an operand.
        """
        return Reservation(self, nbytes, operands)

    def reading(
        self, nbytes: int, operands: Sequence[Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Like `reserved`, for a kernel that writes to no operand but a variable.

        So operands that don't fit beside the results can be read straight from disk.
        """
        if self.disk.limit and nbytes + self.used + self.spilled > self.limit:
            buffers = {buffer for buffer in map(self._find, operands) if buffer is not None}
            if nbytes + sum(buffer.nbytes for buffer in buffers) > self.limit:
                return self._reading_through(nbytes, operands, buffers)
        return self.reserved(nbytes, operands)

    @contextlib.contextmanager
    def _reading_through(
        self, nbytes: int, operands: Sequence[Any], buffers: set[LargeBuffer]
    ) -> Iterator[None]:
        with self.reserved(nbytes, [x for x in operands if type(x) is Cell]):
            for x in operands:
                if type(x) is ndarray:
                    self.check(x, 0, x.nbytes)
            with self._shedding(buffers):
                yield

    def overwrite(self, run: Callable[[list[Any], bool], Result], operands: list[Any]) -> Result:
        """Runs a kernel that allocates nothing, and writes to its first operand.

        That is `reserved(0, operands)`, but quick enough for a loop over a large array's elements.
        """
        if not self.spilled and (buffer := self._large.get(id(operands[0]))) is not None:
            buffer.pins += 1
            try:
                if buffer.is_settled:
                    buffer.used_at = now()
                    return run(operands, True)
            finally:
                buffer.pins -= 1
        with self.reserved(0, operands):
            return run(operands, True)

    def hold(self, array: Array) -> None:
        """Adds an operand to the calling thread's innermost reservation."""
        if reservation := this_thread.reservation:
            reservation.pins += self._admit(0, [array])

    def load(self, value: Any) -> None:
        """Reads back a value that is about to be read.

        It is not pinned, and never refused: what was stored can be fetched though the disk is full.
        """
        buffer = self._find(value) if type(value) is ndarray else None
        if buffer is not None and buffer.missing(value):
            with self._lock:
                chunks = buffer.missing(value)
                nbytes = buffer.size_of(chunks)
                buffer.pins += 1
                try:
                    try:
                        self._take_room(nbytes)
                    except OutOfMemoryError:
                        self._count(nbytes)
                    self._read_in({buffer: chunks})
                finally:
                    buffer.pins -= 1

    def is_present(self, array: Array) -> bool:
        """Tells whether `load` has nothing to do."""
        return (buffer := self._find(array)) is None or not buffer.missing(array)

    def load_small(self, operands: list[Any]) -> None:
        """Reads back those of an op's operands that may be too small to get a reservation."""
        for x in operands:
            if type(x) is ndarray and (x.size <= MAX_SIZE or x.nbytes <= SMALL_BYTES):
                self.load(x)

    @contextlib.contextmanager
    def in_passing(self) -> Iterator[None]:
        """Surrounds a hold on values that a program may already take for freed, and ask room for.

        A transfer lets go a little after its last byte is out, and a session after it has ended.
        """
        self._passing += 1
        try:
            yield
        finally:
            self._passing -= 1

    def filling(self, array: Array) -> Array:
        """Pins a counted array until it is `filled`."""
        for buffer in self._admit(0, [array]):
            buffer.is_filling = True
        return array

    def filled(self, array: Array) -> Array:
        if (buffer := self._find(array)) is not None and buffer.is_filling:
            buffer.is_filling = False
            buffer.pins -= 1
        return array

    # The records

    def _track_large(self, owner: Array, is_due: bool) -> None:
        self._arriving.add(me := threading.get_ident())
        try:
            self._let_in(owner.nbytes, is_due)
            buffer = LargeBuffer(owner, self._freed_large)
            buffer.key, buffer.nbytes = id(owner), owner.nbytes
            buffer.start(this_thread.account, now())
            buffer.account.nbytes += buffer.nbytes
            self._buffers[buffer.key] = buffer
            if type(owner) is ndarray and owns_memory(owner):
                self._large[buffer.key] = buffer
            self._ended += 1
        finally:
            self._arriving.discard(me)

    def _freed(self, buffer: Buffer) -> None:
        del self._buffers[buffer.key]
        self.used -= buffer.nbytes

    def _freed_large(self, buffer: LargeBuffer) -> None:
        # The counts go first: bytes that are counted and can't be spilled would get an op refused.
        resident = buffer.nbytes - buffer.spilled
        self.used -= resident
        self.spilled -= buffer.spilled
        self._ended += 1
        self._mark = min(self._mark, self.limit - self.recycler.nbytes - resident)  # it may be kept
        buffer.account.nbytes -= buffer.nbytes
        self._large.pop(buffer.key, None)
        del self._buffers[buffer.key]
        buffer.discard(self.disk)

    # Letting in

    def _let_in(self, nbytes: int, is_due: bool) -> None:
        if self.used + nbytes <= self._mark:
            self.used += nbytes
        elif is_due:
            self._count(nbytes)
        else:
            self._admit(nbytes)

    def _admit(self, nbytes: int, operands: Sequence[Any] = ()) -> list[LargeBuffer]:
        """Counts `nbytes` and pins `operands`, or else raises having done neither."""
        pins = self._pin(operands)
        if not (all(buffer.is_settled for buffer in pins) and self._take(nbytes)):
            _unpin(pins)  # two ops that each held a part of what they need could both fail
            try:
                pins = self._admit_in_turn(nbytes, operands)
            except OutOfMemoryError:
                if not self._outwait_passing_holds(lambda: self.used + nbytes <= self.limit):
                    raise
                pins = self._admit_in_turn(nbytes, operands)
        if self.spilled and nbytes > SMALL_BYTES and self.used + nbytes > self.limit:
            self._foresee(nbytes)
        return pins

    def _outwait_passing_holds(self, fits: Callable[[], bool]) -> bool:
        """Tells whether a refusal may no longer stand. They may also have ended just before."""
        has_waited = this_thread.make_way is not None and this_thread.make_way()
        deadline = time.monotonic() + _PASSING_SECONDS
        while self._passing and not fits() and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
        return has_waited or fits()

    def _admit_in_turn(self, nbytes: int, operands: Sequence[Any]) -> list[LargeBuffer]:
        me, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_SECONDS
        try:
            while True:
                with self._lock:
                    self._waiting.discard(me)
                    pins = self._pin(operands)
                    try:
                        if self._bring_in(nbytes, operands, deadline):
                            return pins
                    except BaseException:
                        _unpin(pins)
                        raise
                    _unpin(pins)
                    self._waiting.add(me)
                time.sleep(_PAUSE_SECONDS)
        finally:
            self._waiting.discard(me)

    def _bring_in(self, nbytes: int, operands: Sequence[Any], deadline: float) -> bool:
        """Returns false if the caller should wait for another session's op to end."""
        wanted: dict[LargeBuffer, set[int]] = {}
        for x in operands:
            if (buffer := self._find(x)) is not None:
                chunks = buffer.missing(x.peek() if type(x) is Cell else x)
                wanted.setdefault(buffer, set()).update(chunks)
        absent = sum(buffer.size_of(chunks) for buffer, chunks in wanted.items())
        present = sum(buffer.nbytes - buffer.spilled for buffer in wanted)
        if nbytes + absent + present > self.limit:
            raise self._refusal(
                nbytes + absent, "an op's results, and what it updates, must fit at once"
            )
        ended = self._ended
        try:
            self._take_room(nbytes + absent)
        except OutOfMemoryError:
            if self.disk.limit and time.monotonic() < deadline and self._are_others_busy(ended):
                return False
            # With the disk full, values must still be readable. The system can reclaim their pages.
            if self.used + nbytes > self.limit and not this_thread.may_overdraw:
                raise
            self._count(nbytes + absent)
        try:
            self._read_in(wanted)
        except BaseException:
            self.used -= nbytes
            raise
        if absent:
            self._foresee(nbytes + absent)
        return True

    def _are_others_busy(self, ended: int) -> bool:
        """Tells whether another thread has room for a while, or has had since that count."""
        at_work = {each.thread for each in self._reservations.copy()} | self._arriving
        return bool(at_work - self._waiting - {threading.get_ident()}) or self._ended != ended

    def _pin(self, operands: Sequence[Any]) -> list[LargeBuffer]:
        pins = [buffer for buffer in map(self._find, operands) if buffer is not None]
        for buffer in pins:
            buffer.pins += 1
            buffer.user, buffer.used_at = this_thread.account, now()
        return pins

    # Making room

    def _take(self, nbytes: int) -> bool:
        """Counts `nbytes` if they fit. No other thread can come between the test and the sum."""
        if nbytes and self.used + nbytes > self.limit:
            return False
        self.used += nbytes
        self._count(0)
        return True

    def _take_room(self, nbytes: int) -> None:
        """Counts `nbytes`, once buffers have been spilled for them."""
        refusal = ""
        while not self._take(nbytes):  # which another session may do first
            excess = self.used + nbytes - self.limit
            if self.disk.limit and not refusal and self._can_spill():
                refusal = self.spill(max(excess, _LEAST_SHARE * self.limit))
            else:
                raise self._refusal(nbytes, refusal or "the rest is in use, or in small tensors")

    def _refusal(self, nbytes: int, reason: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{format_size(nbytes)} more would pass the memory limit: {format_size(self.used)} "
            f"of {format_size(self.limit)} is in use. Delete tensors, or {self._remedy}"
            + (f". Spilling can't help: {reason}" if self.disk.limit else "")
            + self.rivals(this_thread.account, self.limit)
        )

    # Working ahead

    def _foresee(self, nbytes: int) -> None:
        """Has a thread prepare for another need of that size, while this one's kernel runs."""
        self._foreseen.put(nbytes)
        if self._working_ahead.acquire(blocking=False):
            threading.Thread(target=self._work_ahead, name="farhand-spill", daemon=True).start()

    def _work_ahead(self) -> None:
        most = _AHEAD_SHARE * self.limit
        try:
            while True:
                nbytes = get_within(self._foreseen, _IDLE_SECONDS)
                while not self._foreseen.empty():
                    nbytes = self._foreseen.get()
                excess = self.used + min(nbytes, most) - self.limit
                if excess > 0:
                    self.spill(max(excess, _LEAST_SHARE * self.limit))
                for account in {each.account for each in self._reservations.copy()}:
                    self._read_ahead(account, most)
        except Empty:
            pass
        finally:
            self._working_ahead.release()


class Reservation:
    """See `Memory.reserved`."""

    __slots__ = ("_memory", "_nbytes", "_operands", "_outer", "account", "pins", "thread")

    def __init__(self, memory: Memory, nbytes: int, operands: Sequence[Any]) -> None:
        self._memory = memory
        self._nbytes = nbytes
        self._operands = operands
        self.account = this_thread.account
        self.thread = threading.get_ident()

    def __enter__(self) -> None:
        this_thread.interlude()
        reservations = self._memory._reservations
        reservations.add(self)
        try:
            self.pins = self._memory._admit(self._nbytes, self._operands)
        except BaseException:
            reservations.remove(self)
            raise
        self._operands = ()
        self._outer, this_thread.reservation = this_thread.reservation, self

    def __exit__(self, *details: object) -> None:
        this_thread.reservation = self._outer
        _unpin(self.pins)
        self._memory.used -= self._nbytes
        self._memory._ended += 1
        self._memory._reservations.remove(self)


def _unpin(buffers: list[LargeBuffer]) -> None:
    for buffer in buffers:
        buffer.pins -= 1
