"""Memory of which each session may take only so much."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from farhand_core.dtypes import Array
from farhand_core.errors import OutOfMemoryError
from farhand_core.memory.sizes import format_size
from farhand_core.ops.base.cells import SMALL_BYTES
from farhand_server.hardware.buffers import Account, Buffer, LargeBuffer
from farhand_server.hardware.memory import NOBODY, Memory, this_thread


class RationedMemory(Memory):
    """Charges small buffers to their sessions too, which a worker with no ration is spared."""

    def __init__(self, ration: int, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.ration = ration
        self._makers: dict[int, Account] = {}  # of the small buffers, by key

    def track(self, array: Array, is_due: bool = False) -> Array:
        owner: Any = array.base if type(array.base) is type(array) else array
        if id(owner) not in self._buffers:
            if not is_due:
                self._check_ration(owner.nbytes)
            super().track(array, is_due)
            if owner.nbytes <= SMALL_BYTES:
                account = self._makers[id(owner)] = this_thread.account
                account.small_nbytes += owner.nbytes
        return array

    def could_hold(self, nbytes: int) -> bool:
        return this_thread.account.total + nbytes <= self.ration and super().could_hold(nbytes)

    def _freed(self, buffer: Buffer) -> None:
        self._makers.pop(buffer.key, NOBODY).small_nbytes -= buffer.nbytes
        super()._freed(buffer)

    def _admit(self, nbytes: int, operands: Sequence[Any] = ()) -> list[LargeBuffer]:
        self._check_ration(nbytes)
        return super()._admit(nbytes, operands)

    def _check_ration(self, nbytes: int) -> None:
        account = this_thread.account
        if not nbytes or account is NOBODY or account.total + nbytes <= self.ration:
            return
        self._outwait_passing_holds(lambda: account.total + nbytes <= self.ration)
        if account.total + nbytes > self.ration and not this_thread.may_overdraw:
            raise OutOfMemoryError(
                f"{format_size(nbytes)} more would pass this session's memory limit: it holds "
                f"{format_size(account.total)} of {format_size(self.ration)}. Delete tensors, or "
                "raise --session-memory-limit"
            )
