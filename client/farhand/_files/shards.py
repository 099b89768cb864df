"""A checkpoint's tensors, which the workers that hold the variables write and read."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence

from farhand._files import jobs
from farhand._files.state import Item
from farhand._runtime import composites
from farhand._runtime.device import Device
from farhand._tensor.tensor import Tensor
from farhand_core.errors import InvalidArgumentError, NotFoundError
from farhand_core.files.manifests import Entry, Part, shard_name
from farhand_core.files.roots import joined
from farhand_core.ops import files as ops


def write(
    folder: str, step: int, attempt: int, values: Mapping[str, Tensor], home: Device
) -> dict[str, list[Part]]:
    """Returns where each value has been put. `home` writes those that are on no worker."""
    held: dict[Device, dict[str, Tensor]] = collections.defaultdict(dict)
    keys: dict[str, list[str]] = {name: [] for name in values}
    for name, whole in values.items():
        pieces = composites.split(whole)
        for number, value in enumerate(pieces):
            keys[name].append(key := f"{name}#{number}" if len(pieces) > 1 else name)
            writer = value.device if value.device._is_remote else home
            held[writer][key] = value.to_device(writer)

    saves: dict[str, jobs.Job] = {}
    for writer, tensors in held.items():
        for portion in jobs.portions(tensors, str):
            file = shard_name(step, attempt, len(saves))
            handles = [tensors[key].handle for key in portion]
            attrs = {"path": joined(folder, file), "keys": portion, "checksums": True}
            nbytes = sum(handle.spec.nbytes for handle in handles)
            saves[file] = jobs.Job(ops.SAVE, writer, handles, attrs, nbytes)
    results = jobs.run(f"Saving step {step} in {folder!r}", list(saves.values()))

    parts = {}
    for (file, job), (checksums,) in zip(saves.items(), results, strict=True):
        for key, crc32 in zip(job.attrs["keys"], checksums.numpy(), strict=True):
            parts[key] = Part(file, key, held[job.device][key]._spec, int(crc32))
    return {name: [parts[key] for key in keys[name]] for name in keys}


def read(folder: str, entry: Entry, items: Sequence[Item], home: Device) -> list[Tensor]:
    """Returns each item's value, on its device, once all have matched their checksums."""
    sources: dict[Hashable, list[tuple[Device, Part]]] = {}
    # By reader and file. Each inner dict is an ordered set.
    reads: dict[tuple[Device, str], dict[Part, None]] = collections.defaultdict(dict)
    for item, parts in _matched(entry, items, f"step {entry.step} in {folder!r}"):
        readers = [d if d._is_remote else home for d in composites.leaves(item.variable.device)]
        sources[item.identity] = list(zip(readers, parts, strict=True))
        for reader, part in sources[item.identity]:
            reads[reader, part.file][part] = None

    loads, order = [], []
    for (reader, file), wanted in reads.items():
        for portion in jobs.loads(wanted, lambda p: p.key, lambda p: p.spec.nbytes, reader):
            stored = tuple((p.key, p.spec.shape, p.spec.dtype, None, p.crc32) for p in portion)
            attrs = {"path": joined(folder, file), "stored": stored}
            nbytes = sum(part.spec.nbytes for part in portion)
            loads.append(jobs.Job(ops.LOAD, reader, [], attrs, nbytes))
            order += [(reader, part) for part in portion]
    results = jobs.run(f"Restoring step {entry.step} from {folder!r}", loads)

    loaded = dict(zip(order, [tensor for tensors in results for tensor in tensors], strict=True))
    values = []
    for item in items:
        device = item.variable.device
        value = composites.join(device, map(loaded.__getitem__, sources[item.identity]))
        values.append(value.to_device(device))
    return values


def _matched(entry: Entry, items: Sequence[Item], where: str) -> list[tuple[Item, list[Part]]]:
    """Pairs each variable, under one of its names, with what was stored for it."""
    found: dict[Hashable, tuple[Item, list[Part]]] = {}
    for item in items:
        parts = _parts(entry, item, where)
        first, others = found.setdefault(item.identity, (item, parts))
        if [part.crc32 for part in parts] != [part.crc32 for part in others]:
            raise InvalidArgumentError(
                f"{where} has different values for {first.name!r} and {item.name!r}, which are "
                "one variable here. Restore one of the two names, or give each its own variable"
            )
    return list(found.values())


def _parts(entry: Entry, item: Item, where: str) -> list[Part]:
    """Returns the stored value for each of a variable's components, if they fit it."""
    name = item.name
    parts = entry.variables.get(item.stored_name(entry))
    if not parts:
        raise NotFoundError(f"{where} has no variable {name!r}")
    specs = [x._spec for x in composites.split(item.variable.read())]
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
