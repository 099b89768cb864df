"""Makes one call on arrays and on tensors, and compares all that a program can see of it."""

import ast
import copy
import functools
import operator
import pickle
import warnings
import zlib

import numpy as np

import farhand as fh
from tests.numpy.parity.operands import DTYPES, Draw, Operand
from tests.oracle import pick

MODULES = {"np": np, "copy": copy, "operator": operator, "pickle": pickle}
ERRORS = (
    IndexError,
    OverflowError,
    TypeError,
    ValueError,
    ZeroDivisionError,
    AttributeError,
    BufferError,
    RuntimeError,
)


@functools.cache
def compiled(call):
    """Returns code that leaves the outcome of `call` in `result`, and the names of its operands."""
    tree = ast.parse(call)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    source = (
        f"result = {call}" if isinstance(tree.body[0], ast.Expr) else f"{call}; result = {call[0]}"
    )
    operands = [
        name for name in sorted(names) if len(name) == 1 or name in ("axes", "flag", "order")
    ]
    return compile(source, call, "exec"), operands


class Run:
    """A call, made with `xp` on the arrays of `library`."""

    def __init__(self, call, operands, library, xp):
        self.bases, self.given = {}, {}
        for name, operand in operands.items():
            if isinstance(operand, Operand):
                self.bases[name], self.given[name] = operand.build(library)
            else:
                self.given[name] = copy.copy(operand)
        scope = {**MODULES, **self.given, "xp": xp, "np": fh.numpy if xp is fh.numpy else np}
        self.result = self.error = None
        try:
            exec(compiled(call)[0], scope)
            self.fetched = fh.fetch(scope["result"])
            self.result = scope["result"]
        except ERRORS as error:
            self.error = error.with_traceback(None)


class Trial:
    """One draw of a call's operands, and what NumPy makes of it."""

    def __init__(self, call, seed, xp):
        rng = np.random.default_rng([zlib.crc32(call.encode()), seed])
        draw = Draw(rng, DTYPES[(zlib.crc32(call.encode()) + seed) % len(DTYPES)])
        self.call, self.seed, self.xp, self.draw = call, seed, xp, draw
        self.operands = {name: None if name == "o" else draw[name] for name in compiled(call)[1]}
        with (
            warnings.catch_warnings(record=True, action="always") as self.warnings,
            np.errstate(all="warn"),
        ):
            if "o" in self.operands:
                self.operands = {name: _no_scalar(x) for name, x in self.operands.items()}
                like = np.asarray(Run(call, self.operands, np, np).result)
                dtype = (
                    pick(rng, [like.dtype, fh.float64, draw["d"]]) if like.dtype != object else None
                )
                self.operands["o"] = (
                    draw.array(like.shape, dtype) if like.ndim else Operand(np.zeros((), dtype))
                )
            self.numpy = Run(call, self.operands, np, np)

    def __str__(self):
        given = ", ".join(f"{name}={value!r}" for name, value in self.operands.items())
        return f"{self.call.replace('xp.', f'{self.xp.__name__}.')}, seed {self.seed}: {given}"

    def check(self):
        ours, theirs = Run(self.call, self.operands, fh, self.xp), self.numpy
        self.ours = ours
        if theirs.error or ours.error:
            kinds = [kind for kind in ERRORS if isinstance(theirs.error, kind)]
            assert isinstance(ours.error, tuple(kinds)), (
                f"error {ours.error!r}, not {theirs.error!r}"
            )
            return
        pairs = list(_paired(ours.result, theirs.result))
        self.tolerance = max(
            _tolerance(x) for x in [*theirs.bases.values(), *(x for _, x in pairs), 0]
        )
        self._compare("the result", pairs)
        bases = [(ours.bases[name], base) for name, base in theirs.bases.items()]
        self._compare("the operands", bases)
        for actual, expected in pairs:
            if self.xp is fh.numpy and isinstance(actual, np.ndarray):
                assert actual.dtype.kind not in "biufc", "it ran in the client"
            if isinstance(actual, fh.Tensor):
                assert actual._is_scalar != isinstance(expected, np.ndarray), (
                    f"scalar? {type(expected)}"
                )
        arrays = [pair for pair in pairs if isinstance(pair[1], np.ndarray) and pair[1].size]
        for actual, expected in arrays:
            # An array in this process can't write through, so it has to refuse.
            if not _overwrite(actual):
                is_copy = isinstance(actual, np.ndarray)
                assert is_copy or not expected.flags.writeable, "read-only"
            else:
                assert _overwrite(expected), "not read-only"
        self._compare("the operands after a write to the result", bases)
        for pair in bases:
            for base in pair:
                base[...] = 0
        self._compare(
            "the result after a write to the operands",
            [pair for pair in arrays if isinstance(pair[0], fh.Tensor)],
        )

    def _compare(self, what, pairs):
        for actual, expected in pairs:
            if not isinstance(actual, fh.Tensor | np.ndarray | np.generic):
                assert actual == expected or (actual != actual and expected != expected), (
                    f"{what}: {actual!r}, not {expected!r}"
                )
                continue
            expected = np.asarray(expected)
            found = actual.shape, actual.dtype
            assert found == (expected.shape, expected.dtype), (
                f"{what} spec: {found}, not {expected.shape, expected.dtype}"
            )
            actual = np.asarray(actual)
            same = actual == expected
            if expected.dtype.kind in "fc":
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                same |= np.isclose(
                    actual, expected, 0, self.tolerance * float(scale), equal_nan=True
                )
            assert same.all(), f"{what}: {actual.tolist()}, not {expected.tolist()}"


def _no_scalar(operand):
    """Given `out`, the methods of NumPy's scalars return a scalar in its place."""
    is_scalar = isinstance(operand, Operand) and operand.form == "base[0]"
    return operand._replace(form="base[0, ...]") if is_scalar else operand


def _paired(actual, expected):
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected), "length"
        for pair in zip(actual, expected, strict=True):
            yield from _paired(*pair)
    else:
        yield actual, expected


def _tolerance(x):
    is_inexact = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"
    return float(np.finfo(x.dtype if is_inexact else float).eps) ** 0.7


def _overwrite(x):
    try:
        x[...] = 1
    except ValueError as error:
        assert "read-only" in str(error)
        return False
    return True
