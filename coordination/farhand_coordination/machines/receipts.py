"""The results of calls that changed something, kept so that a repeat changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from farhand_coordination.limits import MAX_WRITE_SECONDS
from farhand_coordination.machines.instructions import CallId, Change, Erase, Save, Write, section
from farhand_protos.v1 import coordination_pb2 as pb

_SECTION = "receipts/"
_KEEP_SECONDS = 2 * MAX_WRITE_SECONDS


@dataclass
class _Receipt:
    key: str
    result: pb.CallResult
    unseen: set[CallId]
    expires: float


class Receipts:
    """A receipt goes when its callers have all seen it, or have long since given up."""

    def __init__(
        self, records: Mapping[str, bytes], save: Callable[[Save], None], now: float
    ) -> None:
        self._save = save
        self._oldest_first: dict[str, _Receipt] = {}
        self._by_agent: dict[int, dict[int, _Receipt]] = {}
        for name, record in section(records, _SECTION):
            stored = pb.StoredReceipt.FromString(record)
            calls = [CallId(call.agent, call.number) for call in stored.calls]
            self._index(_SECTION + name, calls, stored.result, now)

    def find(self, call: CallId) -> pb.CallResult | None:
        receipt = self._by_agent.get(call.agent, {}).get(call.number)
        return receipt.result if receipt else None

    def issue(
        self, calls: Sequence[CallId], result: pb.CallResult, changes: Sequence[Change], now: float
    ) -> None:
        """Saves `changes` and their receipt together."""
        key = f"{_SECTION}{calls[0].agent:016x}-{calls[0].number}"
        stored = pb.StoredReceipt(result=result)
        for call in calls:
            stored.calls.add(agent=call.agent, number=call.number)
        self._index(key, calls, result, now)
        self._save(Save((*changes, Write(key, stored.SerializeToString()))))

    def acknowledge(self, agent: int, below: float, unanswered: Collection[int] = ()) -> None:
        """Notes that `agent` won't repeat any call numbered under `below`, but `unanswered`."""
        for number in list(self._by_agent.get(agent, ())):
            if number < below and number not in unanswered:
                self._release(CallId(agent, number))

    def expire(self, now: float) -> None:
        while self._oldest_first:
            receipt = next(iter(self._oldest_first.values()))
            if receipt.expires > now:
                return
            for call in list(receipt.unseen):
                self._release(call)

    def _index(self, key: str, calls: Sequence[CallId], result: pb.CallResult, now: float) -> None:
        receipt = self._oldest_first[key] = _Receipt(key, result, set(calls), now + _KEEP_SECONDS)
        for call in calls:
            self._by_agent.setdefault(call.agent, {})[call.number] = receipt

    def _release(self, call: CallId) -> None:
        receipt = self._by_agent[call.agent].pop(call.number)
        if not self._by_agent[call.agent]:
            del self._by_agent[call.agent]
        receipt.unseen.remove(call)
        if not receipt.unseen:
            del self._oldest_first[receipt.key]
            self._save(Save((Erase.one(receipt.key),)))
