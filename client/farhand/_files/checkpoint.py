"""`Checkpoint`: variables written by the workers that hold them, and committed in one step."""

from __future__ import annotations

import collections
import contextlib
import operator
import os
import posixpath
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from farhand._device import Device
from farhand._files import jobs
from farhand._scope import DeviceLike, default_device, resolve
from farhand._tensor import Tensor
from farhand._variable import Variable
from farhand.optim import _Optimizer
from farhand_core.errors import (
    CorruptFileError,
    FarhandError,
    InvalidArgumentError,
    InvalidTypeError,
    MissingFileError,
    NotFoundError,
)
from farhand_core.files import manifests
from farhand_core.files.manifests import Entry, Part
from farhand_core.ops import files as ops
from farhand_core.specs import TensorSpec

# By folder. A save sweeps away the files that are not committed, another save's among them.
_save_locks: dict[str, threading.Lock] = {}


class Checkpoint:
    """Saves variables in a folder, and restores them wherever they live by then.

    Each worker writes and reads its own variables, so all need the same storage as their
    `--data-root`. One program at a time may save in a folder.

    Args:
        path: The folder.
        variables: Nested dicts, lists and tuples of them. A variable's place is its name.
        optimizer: Its state for those variables is saved and restored with them.
        keep: How many checkpoints stay, or `None` for all.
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
            raise InvalidTypeError(f"optimizer is one of farhand.optim's, not {optimizer!r}")
        self._folder = jobs.as_path(path)
        self._keep = None if keep is None else _whole("keep", keep, least=1)
        self._variables: dict[str, Variable] = {}
        for name, variable in _named(variables, ()):
            self._add(name, variable)
            if optimizer is not None and variable.dtype.kind not in "biu":
                for slot, state in optimizer.state(variable).items():
                    self._add(f"{name}:{slot}", state)
        if not self._variables:
            raise InvalidArgumentError("a checkpoint needs at least one variable")
        self._device = None if device is None else resolve(device)

    def steps(self) -> list[int]:
        """Returns the steps that can be restored, in the order in which they were saved."""
        with jobs.outside_scopes("Checkpoint.steps"):
            return [entry.step for entry in self._entries()]

    def save(self, step: int | None = None) -> int:
        """Saves the variables, and returns the step once it is committed.

        If it fails or is killed, the checkpoints that were there are still whole.

        Args:
            step: It replaces any checkpoint of that step. By default, one more than the highest.
        """
        lock = _save_locks.setdefault(posixpath.normpath(self._folder), threading.Lock())
        with jobs.outside_scopes("Checkpoint.save"), lock:
            entries = self._entries()
            replace = step is not None
            if step is None:
                step = max((entry.step for entry in entries), default=0) + 1
            step = _whole("step", step, least=0)
            self._sweep()  # a save that was killed may have left the disk full
            try:
                if not entries:
                    self._commit([], replace)  # a folder gets its manifest before any tensors
                self._commit([self._write(step)], replace)
            except FarhandError:
                self._sweep()
                raise
            self._sweep()
        return step

    def restore(self, step: int | None = None) -> int | None:
        """Sets the variables, and returns the step. With no checkpoint yet, it returns `None`.

        No variable changes until every value has been read and has matched its checksum.

        Args:
            step: By default, the one that was saved last.
        """
        step = None if step is None else _whole("step", step, least=0)
        with jobs.outside_scopes("Checkpoint.restore"):
            entries = self._entries()
            if step is None and not entries:
                return None
            entry, values = self._find_and_read(entries, step)
            for variable, value in zip(self._variables.values(), values, strict=True):
                variable.assign(value)
            # Other sessions, and the ops of other threads, see the new values from here on.
            for variable in {v.device: v for v in self._variables.values()}.values():
                variable.handle.wait()
        return entry.step

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self._variables)} variables in {self._folder!r}>"

    def _add(self, name: str, variable: Variable) -> None:
        if self._variables.setdefault(name, variable) is not variable:
            raise InvalidArgumentError(f"two variables of the checkpoint are both named {name!r}")

    def _home(self) -> Device:
        if self._device is not None:
            return resolve(self._device)
        devices = [d for v in self._variables.values() for d in jobs.components(v.device)]
        ordinary = [device for device in devices if not device._is_custom] or [default_device()]
        return max(ordinary, key=lambda device: device._is_remote)

    def _entries(self) -> list[Entry]:
        return manifests.decode(jobs.ask(ops.READ_MANIFEST, self._home(), folder=self._folder))

    def _commit(self, new: list[Entry], replace: bool) -> None:
        home = self._home()
        manifest = home._upload(np.frombuffer(manifests.encode(new), np.uint8))
        jobs.ask(
            ops.COMMIT_MANIFEST,
            home,
            manifest,
            folder=self._folder,
            keep=self._keep,
            replace=replace,
        )

    def _sweep(self) -> None:
        # What is left now goes at the next save, and is no reason to fail this one.
        with contextlib.suppress(FarhandError):
            jobs.ask(ops.SWEEP, self._home(), folder=self._folder)

    def _write(self, step: int) -> Entry:
        home = self._home()
        shards: dict[Device, dict[str, Tensor]] = collections.defaultdict(dict)
        keys: dict[str, list[str]] = {name: [] for name in self._variables}
        for name, variable in self._variables.items():
            values = jobs.unpacked(variable.read())
            for number, value in enumerate(values):
                keys[name].append(key := f"{name}#{number}" if len(values) > 1 else name)
                writer = value.device if value.device._is_remote else home
                shards[writer][key] = value.to_device(writer)

        files = manifests.shard_names(step, len(shards))
        saves = []
        for file, (device, shard) in zip(files, shards.items(), strict=True):
            handles = [value.handle for value in shard.values()]
            attrs = {"path": self._path(file), "keys": tuple(shard), "checksums": True}
            nbytes = sum(handle.spec.nbytes for handle in handles)
            saves.append(jobs.Job(ops.SAVE, device, handles, attrs, nbytes))
        results = jobs.run(f"Saving step {step} in {self._folder!r}", saves)

        parts = {}
        for file, shard, (checksums,) in zip(files, shards.values(), results, strict=True):
            for (key, value), crc32 in zip(shard.items(), checksums.numpy(), strict=True):
                parts[key] = Part(file, key, value._spec, int(crc32))
        return Entry(step, {name: [parts[key] for key in keys[name]] for name in keys})

    def _find_and_read(self, entries: list[Entry], step: int | None) -> tuple[Entry, list[Tensor]]:
        """Chooses again if the program that saves has dropped the checkpoint under this reader."""
        while True:
            steps = [entry.step for entry in entries]
            if step is not None and step not in steps:
                raise NotFoundError(f"{self._folder!r} has no step {step}; its steps are {steps}")
            entry = entries[-1 if step is None else steps.index(step)]
            try:
                return entry, self._read(entry)
            except (CorruptFileError, MissingFileError) as error:
                entries = self._entries()
                if entries and entry not in entries:
                    continue
                if others := [each.step for each in entries if each != entry]:
                    error.add_note(f"restore(step) can take another of the steps {others}.")
                raise

    def _read(self, entry: Entry) -> list[Tensor]:
        home = self._home()
        sources: dict[str, list[tuple[Device, Part]]] = {}
        # By reader and file. Each inner dict is an ordered set.
        reads: dict[tuple[Device, str], dict[Part, None]] = collections.defaultdict(dict)
        for name, variable in self._variables.items():
            readers = [d if d._is_remote else home for d in jobs.components(variable.device)]
            sources[name] = list(zip(readers, self._parts(entry, name), strict=True))
            for reader, part in sources[name]:
                reads[reader, part.file][part] = None

        loads = []
        for (reader, file), parts in reads.items():
            stored = tuple((p.key, p.spec.shape, p.spec.dtype, None, p.crc32) for p in parts)
            attrs = {"path": self._path(file), "stored": stored}
            nbytes = sum(part.spec.nbytes for part in parts)
            loads.append(jobs.Job(ops.LOAD, reader, [], attrs, nbytes))
        results = jobs.run(f"Restoring step {entry.step} from {self._folder!r}", loads)

        loaded = {
            (reader, part): tensor
            for ((reader, _), parts), tensors in zip(reads.items(), results, strict=True)
            for part, tensor in zip(parts, tensors, strict=True)
        }
        return [
            jobs.packed(variable.device, map(loaded.__getitem__, sources[name])).to_device(
                variable.device
            )
            for name, variable in self._variables.items()
        ]

    def _parts(self, entry: Entry, name: str) -> list[Part]:
        """Returns the stored value for each of a variable's components, if they fit it."""
        where = f"step {entry.step} in {self._folder!r}"
        parts = entry.variables.get(name)
        if not parts:
            raise NotFoundError(f"{where} has no variable {name!r}")
        specs: list[TensorSpec] = [x._spec for x in jobs.unpacked(self._variables[name].read())]
        if len(parts) != len(specs):
            if len({(part.spec, part.crc32) for part in parts}) > 1:
                raise InvalidArgumentError(
                    f"{where} has {len(parts)} different values of {name!r}, so it needs a "
                    f"parallel device with {len(parts)} components, not {len(specs)}"
                )
            parts = parts[:1] * len(specs)
        for part, spec in zip(parts, specs, strict=True):
            if part.spec is not spec:
                raise InvalidArgumentError(
                    f"{where} has {name!r} as {part.spec}, but the variable is {spec}"
                )
        return parts

    def _path(self, file: str) -> str:
        return posixpath.join(self._folder, file)


def _named(tree: Any, place: tuple[str, ...]) -> Iterator[tuple[str, Variable]]:
    name = "/".join(place) or "variable"
    if isinstance(tree, Variable):
        if "#" in name:
            raise InvalidArgumentError(f"a name in a checkpoint can't have a '#', as {name!r} does")
        yield name, tree
    elif isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named(item, (*place, str(key)))
    else:
        raise InvalidTypeError(
            f"a checkpoint holds variables, but {name!r} is a {type(tree).__name__}"
        )


def _whole(name: str, value: int, *, least: int) -> int:
    if not hasattr(value, "__index__"):
        raise InvalidTypeError(f"{name} is a whole number, not a {type(value).__name__}")
    if not least <= (number := operator.index(value)) < 1 << 63:
        raise InvalidArgumentError(f"{name} is {least} or more, and below 2**63, not {number}")
    return number
