"""The key-value store's contents. Each write returns the changes to save with its receipt."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Mapping

from farhand_coordination import values
from farhand_coordination.limits import MAX_KEYS, MAX_LIST_BYTES, MAX_STORE_BYTES
from farhand_coordination.machines.instructions import Change, Erase, Write, section
from farhand_core.errors import AlreadyExistsError, FailedPreconditionError, LimitExceededError
from farhand_protos.v1 import coordination_pb2 as pb

_SECTION = "keys/"


class Keys:
    def __init__(self, records: Mapping[str, bytes]) -> None:
        self._records = dict(section(records, _SECTION))
        self._sorted = sorted(self._records)
        self._bytes = sum(map(self._size, self._sorted))
        self._begun_at_zero: set[str] = set()  # by an increment, in this term
        self._lost_counters: set[str] = set()

    def __len__(self) -> int:
        return len(self._records)

    def get(self, key: str) -> pb.KeyValue | None:
        return pb.KeyValue.FromString(self._records[key]) if key in self._records else None

    def entries(self, prefix: str) -> dict[str, pb.KeyValue]:
        keys = self._sorted[self._under(prefix)] if prefix else self._sorted
        size = sum(map(self._size, keys))
        if size > MAX_LIST_BYTES:
            raise LimitExceededError(
                f"the {len(keys)} keys under {prefix!r} hold {size} bytes, and one list returns "
                f"at most {MAX_LIST_BYTES}; use a longer prefix"
            )
        return {key: pb.KeyValue.FromString(self._records[key]) for key in keys}

    def put(self, key: str, value: pb.KeyValue, *, overwrite: bool) -> list[Change]:
        values.check_size(key, value)
        is_new = key not in self._records
        if not is_new and not overwrite:
            raise AlreadyExistsError(f"the key {key!r} exists; pass overwrite=True to replace it")
        if is_new and len(self._records) >= MAX_KEYS:
            raise LimitExceededError(
                f"can't add {key!r}: the store has its limit of {MAX_KEYS} keys"
            )
        value.DiscardUnknownFields()
        record = value.SerializeToString()
        total = self._bytes - (0 if is_new else self._size(key)) + len(key.encode()) + len(record)
        if total > MAX_STORE_BYTES:
            raise LimitExceededError(
                f"can't write {key!r}: the store would pass its limit of {MAX_STORE_BYTES} bytes"
            )
        if is_new:
            bisect.insort(self._sorted, key)
        self._records[key] = record
        self._begun_at_zero.discard(key)
        self._bytes = total
        return [Write(_SECTION + key, record)]

    def note_lost(self, counters: Iterable[str]) -> None:
        """Takes note of keys that were counting in a state that is gone."""
        self._lost_counters.update(itertools.islice(counters, MAX_KEYS - len(self._lost_counters)))

    def increment(self, key: str, amount: int, *, outlived_a_state: bool = False) -> list[Change]:
        value = self.get(key)
        from_zero = value is None or key in self._begun_at_zero
        if from_zero and (outlived_a_state or key in self._lost_counters):
            raise FailedPreconditionError(
                f"can't increment {key!r}: the coordinator has restarted without its keys, so the "
                "count would start again. Put the value to go on from, with overwrite=True. "
                "A coordinator with --state-dir keeps its keys"
            )
        current = 0 if value is None else values.from_proto(value)
        if not isinstance(current, int):
            raise FailedPreconditionError(
                f"can't increment {key!r}: it holds {type(current).__name__}, not an integer"
            )
        total = values.check_integer(current + amount, f"{key!r} plus {amount}")
        changes = self.put(key, pb.KeyValue(integer=total), overwrite=True)
        if from_zero:
            self._begun_at_zero.add(key)
        return changes

    def delete(self, key: str) -> list[Change]:
        self._lost_counters -= {k for k in self._lost_counters if f"{k}/".startswith(f"{key}/")}
        self._remove(self._under(key))
        if key in self._records:
            position = bisect.bisect_left(self._sorted, key)
            self._remove(slice(position, position + 1))
        return [Erase.one(_SECTION + key), Erase.under(_SECTION + key)]

    def _remove(self, positions: slice) -> None:
        for key in self._sorted[positions]:
            self._bytes -= self._size(key)
            del self._records[key]
            self._begun_at_zero.discard(key)
        del self._sorted[positions]

    def _under(self, prefix: str) -> slice:
        return slice(*(bisect.bisect_left(self._sorted, bound) for bound in Erase.under(prefix)))

    def _size(self, key: str) -> int:
        return len(key.encode()) + len(self._records[key])
