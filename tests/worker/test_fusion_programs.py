"""Random programs give the same bits, layouts and errors with fusion and spilling as without."""

import random
import re

import numpy as np
import pytest

import farhand as fh
from tests.faults.rig import Gate
from tests.marks import slow
from tests.support import W0
from tests.worker import fusion_probes

PLUGINS = ["tests.worker.fusion_probes", "tests.faults.plugin"]
SHAPES = [(70_001,), (220, 220), (38, 38, 38), (3, 20_000), (20_000, 3), (730, 730)]
DTYPES = [
    "float64",
    "float64",
    "float32",
    "float32",
    "int32",
    "int8",
    "complex64",
    "bool",
    "float16",
]
UNARY = "-{} abs({}) fh.exp({}) fh.tanh({}) fh.sqrt({}) fh.nn.relu({}) fh.nn.sigmoid({}) {}**2"
BINARY = "({}+{}) ({}+{}) ({}-{}) ({}*{}) ({}*{}) ({}/{}) ({}<{}) fh.maximum({},{}) ({}//{})"
NAMES = "abcd"


class Writer:
    """Writes statements over the tensors a to d, which have one shape and a rim to spare."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.shape = SHAPES[seed % len(SHAPES)]
        self.pick = self.rng.choice

    def window(self):
        return "[" + ", ".join(self.pick(["1:-1", ":-2", "2:"]) for _ in self.shape) + "]"

    def leaf(self, is_inner):
        x = self.pick(NAMES)
        if self.rng.random() < 0.15:
            is_square = self.shape == self.shape[::-1]
            x += self.pick(["[::-1]", "[..., ::-1]", ".T" if is_square else ""])
        return x + self.window() if is_inner else x

    def expression(self, is_inner, depth=3):
        def part():
            return self.expression(is_inner, depth - 1)

        if depth == 0 or (depth < 3 and self.rng.random() < 0.2):
            return self.leaf(is_inner)
        row = "row[1:-1]" if is_inner else "row"
        match self.rng.randrange(12):
            case 0 | 1:
                return "(" + self.pick(UNARY.split()).format(part()) + ")"
            case 2 | 3:
                other = self.pick(["2", "0.5", "3", "1000", row, "total"])
                return self.pick(BINARY.split()).format(*self.rng.sample([part(), other], 2))
            case 4:
                return f"fh.where({part()} != 1, {part()}, {self.pick(['0', part()])})"
            case 5:
                return f"fh.astype({part()}, fh.{self.pick(DTYPES)})"
            case 6 if self.rng.random() < 0.3:  # it fails if the last element comes into it
                return f"({part()} + 2 ** trap{self.window() if is_inner else ''})"
        return self.pick(BINARY.split()).format(part(), part())

    def statement(self):
        x, y = self.rng.sample(NAMES, 2)
        whole, inner = self.expression(False), self.expression(True)
        axis = self.pick([None, *range(len(self.shape))])
        fold = self.pick(["sum", "sum", "mean", "max", "any", "var"])
        rim = f"{x}[(slice(1, -1),) * {len(self.shape) - 1}]"
        return self.pick(
            [
                f"{x} = {whole}",
                f"{x} = {whole}; {y} = {x} * {y}; {x} = {x} - 1",
                f"{x} {self.pick('+-*')}= {whole}",
                f"{x} += 1; {x} *= {y}; {x} -= {self.pick(['1', '300'])}",
                f"{x}{self.window()} = {inner}",
                f"{x}{self.window()} = {inner}",
                f"{x}{self.window()} += {inner}",
                f"t = {whole}; {x}[1] = 0; {y} = t + {x}; del t",
                f"t = {inner}; u = {self.expression(True)}; {x}{self.window()} = t; "
                f"{y}{self.window()} = u; del t, u",
                f"out.append(fh.{fold}({whole}, axis={axis}))",
                f"t = {whole}; out += [fh.sum(t, axis={axis}), fh.min(t * 2, axis=0)]; del t",
                f"total = fh.mean({inner})",
                f"out.append(fh.concat([{rim}[..., :1], {inner}, {inner}], axis=-1))",
                f"{x} = fh.concat([{x}[:1], fh.concat([({y}[1:-1] + 1) * 2, {x}[-1:] * 2])])",
                f"{whole}",
                "out.append(float(abs(total)))",
            ]
        )


def described(error):
    return type(error), re.sub(r"task:\d+", "", str(error)), getattr(error, "__notes__", None)


def outcome(writer, lines, gate):
    rng, shape = np.random.default_rng(0), writer.shape
    trap = np.ones(shape, np.int8)
    trap.flat[-1] = -1
    data = {"trap": trap, "row": rng.random(shape[-1], np.float32), "total": np.float32(1)}
    for name, dtype in zip(NAMES, writer.dtypes, strict=True):
        data[name] = (rng.random(shape) * 4).astype(dtype)
    scope = {"fh": fh, "out": [], **{name: fh.asarray(x) for name, x in data.items()}}
    seen = []
    if gate:  # so that the worker has the whole program before it
        gate(scope["total"])
    for number, line in enumerate(lines):
        if gate and "float(" in line:
            gate.open()
        try:
            exec(compile("\n" * number + line, "program", "exec"), scope)
        except (fh.errors.FarhandError, TypeError) as error:
            seen.append(described(error))
    if gate:
        gate.open()
    # The target of a failed update raises once, and then has its last good values.
    for x in [*scope["out"], *(scope[name] for name in NAMES * 2)]:
        try:
            is_tensor = isinstance(x, fh.Tensor)
            seen.append(
                (x.numpy().tobytes(), fh.apply_op("strides", x).tolist()) if is_tensor else repr(x)
            )
        except fh.errors.FarhandError as error:
            seen.append(described(error))
    scope.clear()
    return seen


@pytest.fixture(scope="module")
def clusters():
    with (
        fh.LocalCluster(1, threads=3, plugins=[*PLUGINS, "tests.force_spilling"]) as forced,
        fh.LocalCluster(
            1, threads=1, spill_limit=0, plugins=[*PLUGINS, "tests.no_fusion"]
        ) as plain,
    ):
        yield forced, plain


def compare(clusters, seed, folder):
    writer = Writer(seed)
    writer.dtypes = [writer.pick(DTYPES[: writer.pick([2, 4, 9])]) for _ in NAMES]
    lines = [writer.statement() for _ in range(6)]
    if seed % 3 == 0:  # a loop, whose later turns go by what the worker has learnt
        lines[2:] = [f"for _ in range(5): {line}" for line in lines[2:4]]
    outcomes, sweeps = [], []
    for number, cluster in enumerate(clusters):
        with fh.connect(cluster) as session, fh.device(W0):
            seen = outcome(writer, lines, Gate(folder / f"{seed}-{number}") if seed % 5 else None)
            try:
                session.sync()
            except fh.errors.FarhandError as error:
                seen.append(described(error))
            outcomes.append(seen)
            sweeps.append(fusion_probes.sweeps())
    is_same = [fused == plain for fused, plain in zip(*outcomes, strict=True)]
    assert all(is_same), "\n".join([f"{seed}: {is_same} {writer.dtypes}", *lines])
    assert not sweeps[1]
    return sum(sweeps[0])


@pytest.mark.parametrize("seeds", [range(8), slow(range(8, 60))], ids=["few", "many"])
def test_fusion_and_spilling_change_no_value_and_no_error(clusters, seeds, tmp_path):
    fused_ops = sum(compare(clusters, seed, tmp_path) for seed in seeds)
    assert fused_ops > 10 * len(seeds)
