"""`Checkpoint`: variables written by the workers that hold them, and committed in one step."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import os
import posixpath
import random
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from farhand._base.background import on_thread
from farhand._cluster.session import Session
from farhand._cluster.steps import between_steps
from farhand._files import jobs, shards, sources, state, turns
from farhand._files.runs import Run, run_of
from farhand._files.state import Item
from farhand._remote.device import RemoteDevice
from farhand._runtime import composites
from farhand._runtime.device import Device
from farhand._runtime.local import LOCAL
from farhand._runtime.placement import place_file
from farhand._runtime.scope import DeviceLike, default_session, resolve
from farhand._tensor.tensor import Tensor
from farhand.optim import _Optimizer
from farhand_core import errors
from farhand_core.files import manifests
from farhand_core.files.manifests import Entry, Stream
from farhand_core.mutexes import Lock
from farhand_core.ops import files as ops

_RETRIES = 3

# By folder. A save ends any other that is under way there, so this process's take turns.
_save_locks: weakref.WeakValueDictionary[str, Lock] = weakref.WeakValueDictionary()


class _Restore(NamedTuple):
    step: int
    devices: list[Device]
    changes: list[Callable[[], object]]
    wait: Callable[[], None]  # for the variables' updates


class Checkpoint:
    """Saves variables in a folder, and restores them wherever they live by then.

    Each worker writes and reads its own variables or shards, so all need the same storage as
    their `--data-root`. The process's random stream is saved and restored too.

    Args:
        path: The folder.
        variables: Nested dicts, lists and tuples of them, which each save and restore looks at
            anew. A variable's place is its name. There may be generators among them, and tensors,
            which are restored in place.
        optimizer: Its state for those variables, its own variables, and the settings that the
            run has changed go with them.
        keep: How many of this run's checkpoints stay, or `None` for all. Other runs' always do.
        device: Which one keeps the manifest, and handles the variables that are not on a worker.
            By default the first worker that has a variable, or else the local device.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        variables: Any,
        *,
        optimizer: _Optimizer | None = None,
        keep: int | None = 3,
        device: DeviceLike | None = None,
    ) -> None:
        if not isinstance(optimizer, _Optimizer | None):
            raise errors.InvalidTypeError(f"optimizer is one of farhand.optim's, not {optimizer!r}")
        self._folder = jobs.as_path(path)
        self._keep = None if keep is None else _whole("keep", keep, least=1)
        self._variables = variables
        self._optimizer = optimizer
        self._device = None if device is None else resolve(device)
        place = posixpath.normpath(self._folder)
        self._lock = _save_locks.setdefault(place, Lock())
        model = [item.variable for item in state.listed(variables)]
        self._run = run_of(place, model) if model else Run()

    def steps(self) -> list[int]:
        """Returns the steps that can be restored, in the order in which they were saved."""
        with jobs.outside_scopes("Checkpoint.steps"):
            return [entry.step for entry in self._find(self._home(state.listed(self._variables)))]

    def save(self, step: int | None = None, *, replace: bool = False) -> int:
        """Saves the variables, and returns the step once it is committed.

        If it fails or is killed, the checkpoints that were there are still whole.

        Args:
            step: By default, one more than the highest. It replaces this run's checkpoint of
                that step.
            replace: Whether it may replace another run's, too.
        """
        turns.wait(self._folder)
        with self._lock:
            return self._begin_save(step, replace)()

    async def save_async(self, step: int | None = None, *, replace: bool = False) -> int:
        """Does what `save` does, without blocking the event loop.

        It takes the values as it starts, so other coroutines may go on changing them.
        """
        finish = self._begin_save(step, replace)

        def in_turn() -> int:
            turns.wait(self._folder)
            with self._lock:
                return finish()

        return await turns.take(self._folder, in_turn)

    def restore(self, step: int | None = None) -> int | None:
        """Sets the variables, and returns the step. With no checkpoint yet, it returns `None`.

        No variable changes until every value has been read and has matched its checksum. From
        then on all do, even if Ctrl-C is pressed.

        Args:
            step: By default, the one of these variables that was saved last.
        """
        with jobs.outside_scopes("Checkpoint.restore"):
            if (found := self._prepare_restore(step)) is None:
                return None

            def change() -> None:
                found.wait()  # until a failed update has raised, its variable takes no value
                _all_or_none(found.changes, found.wait)

            between_steps(found.devices, change)
        return found.step

    async def restore_async(self, step: int | None = None) -> int | None:
        """Does what `restore` does, without blocking the event loop.

        All the variables change in one turn of the loop, or none does.
        """
        with jobs.outside_scopes("Checkpoint.restore"):
            if (found := await on_thread(lambda: self._prepare_restore(step))) is None:
                return None
            await on_thread(found.wait)
            between_steps(found.devices, lambda: _all_or_none(found.changes, lambda: None))
            await on_thread(found.wait)
        return found.step

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(state.listed(self._variables))} variables in {self._folder!r}>"

    def _begin_save(self, step: int | None, replace: bool) -> Callable[[], int]:
        """Takes the values. Returns a function that saves them."""
        step = None if step is None else _whole("step", step, least=0)
        with jobs.outside_scopes("Checkpoint.save"):
            model = self._model()
            home = self._home(model)
            values, stream, streams = between_steps(_devices(model), lambda: self._snapshot(model))
        kind, numbers = state.kind(self._optimizer), state.changed_numbers(self._optimizer)

        def write(entries: list[Entry], attempt: int) -> list[Entry]:
            number, run = self._number(entries, step, replace)
            parts = shards.write(self._folder, number, attempt, values, home)
            new = Entry(number, parts, run, self._keep, kind, numbers, stream, streams)
            return shards.indexed(self._folder, attempt, manifests.with_entry(entries, new), home)

        def finish() -> int:
            with jobs.outside_scopes("Checkpoint.save"):
                sources.release(self._folder)  # the save may drop what was restored
                entry = self._commit(write, home)
            self._run.note_save(entry)
            return entry.step

        return finish

    def _prepare_restore(self, step: int | None) -> _Restore | None:
        """Reads the values, and changes nothing."""
        step = None if step is None else _whole("step", step, least=0)
        turns.wait(self._folder)
        model = self._model()
        home = self._home(model)
        entries = self._find(home)
        if step is None and not entries:
            return None
        entry, values = self._read(entries, step, model, home)
        changes: list[Callable[[], object]]
        changes = [functools.partial(item.assign, value) for item, value in values]
        changes.append(functools.partial(state.resume_numbers, self._optimizer, entry))
        for name, generator in state.generators(self._variables).items():
            if name not in entry.generators:
                raise errors.NotFoundError(
                    f"step {entry.step} in {self._folder!r} has no generator {name!r}"
                )
            changes.append(functools.partial(state.resume, entry.generators[name], generator))
        items = [item for item, _ in values]
        if state.is_whole(entry, items):  # or else it only borrows from another run
            changes.append(functools.partial(self._resume, entry))
        return _Restore(entry.step, _devices(model), changes, functools.partial(_wait_for, items))

    def _model(self) -> list[Item]:
        if not (model := state.listed(self._variables)):
            raise errors.InvalidArgumentError("a checkpoint needs at least one variable")
        return model

    def _home(self, model: list[Item]) -> Device:
        if self._device is not None:
            return resolve(self._device)
        return place_file((host, 0) for device in _devices(model) if (host := device._storage()))

    def _snapshot(self, model: list[Item]) -> tuple[dict[str, Tensor], Stream, dict[str, Stream]]:
        items = state.to_save(model, self._optimizer)
        values = {item.identity: item.read() for item in items}
        generators = state.generators(self._variables)
        streams = {name: state.stream_of(generator) for name, generator in generators.items()}
        return {item.name: values[item.identity] for item in items}, state.stream_of(), streams

    def _entries(self, device: Device) -> list[Entry]:
        return manifests.decode(jobs.ask(ops.READ_MANIFEST, device, folder=self._folder))

    def _find(self, home: Device) -> list[Entry]:
        """Returns the checkpoints. It raises if they are where `home` can't see them."""
        if (entries := self._entries(home)) or self._device is not None:
            return entries
        for device in _other_storage(home):
            try:
                elsewhere = self._entries(device)
            except errors.FarhandError:  # such as a worker that has no data root
                continue
            if elsewhere and not (entries := self._entries(home)):  # it may have just been saved
                raise errors.NotFoundError(
                    f"{home} finds no checkpoint in {self._folder!r}, but {device} finds step "
                    f"{elsewhere[-1].step} there: they don't see the same files. Give Checkpoint "
                    "the device= whose files you mean, or give all workers one --data-root"
                )
        return entries

    def _number(self, entries: list[Entry], step: int | None, replace: bool) -> tuple[int, str]:
        """Returns the step and the run of a new checkpoint."""
        if step is None:
            step = _whole("step", max((entry.step for entry in entries), default=0) + 1, least=0)
        run = self._run.name_at(step)
        if not replace and any(entry.step == step and entry.run != run for entry in entries):
            raise errors.AlreadyExistsError(
                f"{self._folder!r} has a step {step} of another run. Call restore() to go on with "
                f"that run, use another folder, or give it up with save({step}, replace=True)"
            )
        return step, run

    def _commit(self, write: Callable[[list[Entry], int], list[Entry]], home: Device) -> Entry:
        """Starts again if another save takes over, as that of a worker that thaws can."""
        ask = functools.partial(jobs.ask, folder=self._folder)
        retries = _RETRIES
        while True:
            started, attempt = time.monotonic(), secrets.randbits(32)
            try:
                entries = manifests.decode(ask(ops.BEGIN_SAVE, home, attempt))
                manifest = manifests.encode(entries := write(entries, attempt))
                ask(ops.COMMIT_SAVE, home, attempt, home._upload(np.frombuffer(manifest, np.uint8)))
                return entries[-1]
            except errors.FarhandError as error:
                is_overtaken = False
                with contextlib.suppress(errors.FarhandError):
                    is_overtaken = not any(ask(ops.ABANDON_SAVE, home, attempt))
                if not (is_overtaken and retries and isinstance(error, OSError)):
                    raise
            retries -= 1
            # The rival needs about as long as this did.
            time.sleep(random.SystemRandom().uniform(0, 2) * (time.monotonic() - started))

    def _read(
        self, entries: list[Entry], step: int | None, model: list[Item], home: Device
    ) -> tuple[Entry, list[tuple[Item, Tensor | int]]]:
        """Chooses again if the program that saves has dropped the checkpoint under this reader."""
        while True:
            chosen = None
            try:
                entry = shards.opened(
                    self._folder, chosen := self._choose(entries, step, model, home), home
                )
                items = state.to_restore(model, self._optimizer, entry)
                stored = [item for item in items if not item.is_implied]
                values = shards.read(self._folder, entry, stored, home)
            except (errors.CorruptFileError, errors.MissingFileError) as error:
                before, entries = entries, self._entries(home)
                if entries and (chosen not in entries if chosen else entries != before):
                    continue
                if others := [each.step for each in entries if each != chosen]:
                    error.add_note(f"restore(step) can take another of the steps {others}.")
                raise
            zeros = [(item, 0) for item in items if item.is_implied]
            return entry, [*zip(stored, values, strict=True), *zeros]

    def _choose(
        self, entries: list[Entry], step: int | None, model: list[Item], home: Device
    ) -> Entry:
        if step is not None:
            steps = [entry.step for entry in entries]
            if step not in steps:
                raise errors.NotFoundError(
                    f"{self._folder!r} has no step {step}; its steps are {steps}"
                )
            return entries[steps.index(step)]
        latest = {entry.run: entry for entry in entries}
        for entry in reversed(entries):
            if entry is latest[entry.run]:
                whole = shards.opened(self._folder, entry, home)
                if all(item.stored_name(whole) in whole.variables for item in model):
                    return entry
        return entries[-1]

    def _resume(self, entry: Entry) -> None:
        self._run.note_restore(entry)
        if entry.random is not None:
            state.resume(entry.random)


def _devices(items: list[Item]) -> list[Device]:
    wholes = dict.fromkeys(item.variable.device for item in items)
    return [host for x in wholes for leaf in composites.leaves(x) for host in leaf._hosts()]


def _other_storage(home: Device) -> Iterator[Device]:
    """Yields a device of each process but `home`'s."""
    session = home._owner or default_session()
    devices = session.devices() if isinstance(session, Session) else []
    for device in {str(d).rpartition("/device:")[0]: d for d in [*devices[::-1], LOCAL]}.values():
        if device is not home:
            yield device


def _wait_for(items: list[Item]) -> None:
    """Waits until the variables' updates have run, and raises if one has failed."""
    remote: dict[RemoteDevice, list[Any]] = collections.defaultdict(list)
    for item in items:
        for value in composites.split(item.read()):
            if isinstance(value.device, RemoteDevice):
                remote[value.device].append(value.handle)
            else:
                value.handle.wait()
    for device, handles in remote.items():
        device._describe(handles)


def _all_or_none(changes: list[Callable[[], object]], wait: Callable[[], None]) -> None:
    """Makes changes that can be repeated, and waits for them. Ctrl-C is raised after both.

    Pressing it again ends the wait, but the changes are on their way by then.
    """
    pending = collections.deque(changes)
    interrupts: list[BaseException] = []
    while pending or len(interrupts) < 2:
        try:
            while pending:
                pending[0]()
                pending.popleft()
            wait()
            break
        except (KeyboardInterrupt, SystemExit) as interrupt:
            interrupts += (interrupt,)
    if interrupts:
        raise interrupts[0]


def _whole(name: str, value: int, *, least: int) -> int:
    if not hasattr(value, "__index__"):
        raise errors.InvalidTypeError(f"{name} is a whole number, not a {type(value).__name__}")
    if not least <= (number := operator.index(value)) < 1 << 63:
        raise errors.InvalidArgumentError(
            f"{name} is {least} or more, and below 2**63, not {number}"
        )
    return number
