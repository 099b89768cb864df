"""The chain of view ops that leads from a root to a view, and how it is kept short."""

from __future__ import annotations

from typing import Any, TypeAlias

from farhand._runtime.device import Device, TensorHandle
from farhand._tensor.indexing import (
    PAST_THE_START,
    Found,
    Parsed,
    compose,
    is_constant,
    locate,
    parse,
)
from farhand._tensor.layouts import layout, offset
from farhand_core.ops import slices
from farhand_core.ops import views as ops
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.slices import Bounds
from farhand_core.specs import TensorSpec

Shape: TypeAlias = tuple[int, ...]

_MAX_DEPTH = 6


class Step:
    """One view op, applied to what `parent` gives, or else to the root.

    Attributes:
        is_plain: Whether this process knows every position from the root to here.
    """

    __slots__ = (
        *("__weakref__", "_fixed_path", "attrs", "before_write", "depth", "device", "is_plain"),
        *("op", "parent", "positions", "spec"),
    )

    spec: TensorSpec
    device: Device
    _fixed_path: ops.Path | None  # unset until it is needed

    def __init__(self, parent: Step | None, op: OpDef, positions: list[Any], attrs: Attrs) -> None:
        self.parent = parent
        self.op = op
        self.positions = positions
        self.attrs = attrs
        self.depth: int = parent.depth + 1 if parent else 1
        self.is_plain: bool = op is not ops.SELECT and (parent is None or parent.is_plain)
        self.before_write: dict[Any, Any] | None = None  # see `_autodiff.views`

    def repeats(self, other: Step) -> bool:
        """Tells whether `other` takes the same part of the same parent."""
        mine, theirs = self.parent, other.parent
        return (
            (mine is theirs or bool(mine and theirs and mine.repeats(theirs)))
            and self.op is other.op
            and self.positions == other.positions
            and self.attrs == other.attrs
        )

    def path(self) -> tuple[ops.Path, list[Any]]:
        """Returns the whole chain from the root, as `assign` takes it."""
        chain = []
        step: Step | None = self
        while step is not None:
            chain.append(step)
            step = step.parent
        chain.reverse()
        path = tuple((s.op.name, tuple(s.attrs.items()), len(s.positions)) for s in chain)
        return path, [position for s in chain for position in s.positions]

    def was_taken_by(self, key: Any) -> bool:
        """Tells whether this is sure to be the root's part at `key`, without working that out."""
        return False

    def fixed_path(self) -> ops.Path | None:
        """Returns the path to here, if it takes no positions and can be written through."""
        if not hasattr(self, "_fixed_path"):
            path, positions = self.path()
            is_writable = all(op in ops.WRITABLE for op, _, _ in ops.steps(path, positions))
            self._fixed_path = path if is_writable and not positions else None
        return self._fixed_path

    def take(self, base: TensorHandle) -> TensorHandle:
        """Returns this step's part of what its parent gives. No interpreter may be looking."""
        part: TensorHandle = base.device._execute(
            self.op, [base, *self.positions], self.attrs, False
        )
        return part


class Slice(Step):
    """A `getitem` of known bounds, as a form and bounds: see `farhand_core.ops.slices`.

    Loops make one of these for each subscript, so the op's own operands are left until needed.

    Attributes:
        whole: The shape that it is a slice of.
        key: What the root was indexed with, if that alone led here.
    """

    __slots__ = ("_parsed", "bounds", "form", "found", "key", "whole")

    op = ops.GETITEM
    is_plain = True

    def __init__(self, parent: Step | None, whole: Shape, found: Found, key: Any = False) -> None:
        self.parent = parent
        self.whole = whole
        self.form, self.bounds, self.spec = self.found = found
        self.key = key
        self.depth = parent.depth + 1 if parent else 1
        self.before_write = None
        self._parsed: Parsed | None = None

    @property
    def positions(self) -> list[Any]:  # type: ignore[override]
        return self._parse()[1]

    @property
    def attrs(self) -> Attrs:  # type: ignore[override]
        return {"pattern": self._parse()[0], "copy": False}

    def _parse(self) -> Parsed:
        if self._parsed is None:
            self._parsed = parse(slices.key_of(self.form, self.bounds), self.whole)
        return self._parsed

    def repeats(self, other: Step) -> bool:
        if type(other) is Slice and other.parent is self.parent and other.form == self.form:
            return other.bounds == self.bounds
        return super().repeats(other)

    def was_taken_by(self, key: Any) -> bool:
        return key is self.key and is_constant(key)

    def take(self, base: TensorHandle, copy: bool = False) -> TensorHandle:
        device = base.device
        if device._runs_slices and (not copy or self.spec.size <= slices.MAX_SIZE):
            return device._read_slice(base, self.form, self.bounds, self.spec, copy)
        attrs = {**self.attrs, "copy": copy}
        part: TensorHandle = device._execute(self.op, [base, *self.positions], attrs, False)
        return part


def next_slice(last: Step, key: Any) -> Slice | None:
    """Returns the slice that `key` takes of the view at `last`, if it is as simple as that."""
    spec = last.spec
    if not (spec.known and last.is_plain) or not (found := locate(key, spec)):
        return None
    form, bounds, part = found
    if type(last) is not Slice:
        is_short = last.op is not ops.GETITEM and last.depth < _MAX_DEPTH
        return Slice(last, spec.shape, found) if is_short else None
    if not last.form.strip("is"):
        return Slice(last.parent, last.whole, (*_within(last, form, bounds), part))
    both = compose(slices.key_of(last.form, last.bounds), slices.key_of(form, bounds), last.whole)
    if both is None or not (found := locate(both, TensorSpec(last.whole, spec.dtype))):
        return None
    return Slice(last.parent, last.whole, (found[0] + "." * ("." in form), found[1], part))


def _within(outer: Slice, form: str, bounds: Bounds) -> tuple[str, Bounds]:
    """Counts a form's bounds from the start of what `outer` is a slice of, in steps of 1."""
    letters, theirs, mine = iter(form), iter(outer.bounds), iter(bounds)
    joined, shifted = "", []
    for axis in outer.form:
        start = next(theirs)
        if axis == "i":
            joined += "i"
            shifted.append(start)
            continue
        stop = next(theirs)
        while (letter := next(letters, "")) in ("n", "."):
            joined += letter
        joined += letter or "s"
        if letter == "i":
            shifted.append(start + next(mine))
        elif letter == "s":
            shifted += (start + next(mine), start + next(mine))
        elif letter == "t":
            first, end = start + next(mine), start + max(next(mine), -1)
            shifted += (first, end if end >= 0 else PAST_THE_START, next(mine))
        else:
            shifted += (start, stop)
    return joined + "".join(letters), (*shifted, *mine)


def next_step(
    root: TensorSpec, last: Step | None, op: OpDef, positions: list[Any], attrs: Attrs
) -> Step:
    """Returns the step that follows `last`, or a shorter chain that leads to the same view.

    Without that, each write in a loop over `rest = rest[1:]` would take longer than the last.
    """
    step = _merged(root, last, op, positions, attrs)
    return step if step.depth <= _MAX_DEPTH else _flattened(root, step)


def _merged(
    root: TensorSpec, last: Step | None, op: OpDef, positions: list[Any], attrs: Attrs
) -> Step:
    if last is None or last.op is not op or not (last.spec.known and root.known):
        return Step(last, op, positions, attrs)
    before = last.parent
    if op is ops.RESHAPE:
        return Step(before, op, positions, attrs)
    if op is ops.PERMUTE_DIMS and len(attrs["axes"]) == last.spec.ndim:
        return Step(before, op, [], {"axes": tuple(last.attrs["axes"][i] for i in attrs["axes"])})
    if op is ops.GETITEM:
        shape = (before.spec if before else root).shape
        first = ops.numpy_key(last.attrs["pattern"], last.positions)
        key = compose(first, ops.numpy_key(attrs["pattern"], positions), shape)
        if key is not None:
            pattern, positions, _ = parse(key, shape)
            return Step(before, op, positions, {"pattern": pattern, "copy": False})
    return Step(last, op, positions, attrs)


def _flattened(root: TensorSpec, last: Step) -> Step:
    """Puts one `strided` step in place of a chain, as far back as its positions are known."""
    base: Step | None = last
    while base and base.op in ops.WRITABLE and base.op is not ops.SELECT:
        base = base.parent
    if base is last:
        return last
    if base and not ((start := layout(root, *base.path())) is not None and start.flags.contiguous):
        return last
    spec = base.spec if base else root
    path, positions = last.path()
    earlier, taken = base.path() if base else ((), [])
    # Taking a complex part changes the size of the elements, but may as well come last.
    parts = [attrs for name, attrs, _ in path[len(earlier) :] if name == ops.COMPLEX_PART.name]
    path = tuple(entry for entry in path[len(earlier) :] if entry[0] != ops.COMPLEX_PART.name)
    view = layout(spec, path, positions[len(taken) :])
    if view is None or not path:
        return last
    strides = tuple(stride // view.itemsize for stride in view.strides)
    first = offset(view) // view.itemsize if view.size else 0
    step = Step(base, ops.STRIDED, [first], {"shape": view.shape, "strides": strides})
    step.spec = TensorSpec(view.shape, spec.dtype)
    return Step(step, ops.COMPLEX_PART, [], dict(parts[0])) if parts else step
