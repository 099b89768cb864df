"""Holds every op to the memory that its plan says it needs, which is what a worker reserves."""

import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from farhand_core.ops.base.cells import UNLIMITED, Cell
from farhand_core.ops.base.labels import WHOLE
from farhand_core.ops.base.libraries import scipy_for
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OPS, Effects
from farhand_core.ops.base.scratch import ALLOWANCE
from tests.core.axis_rules.calls import F32, F64, Held, calls_by_op
from tests.core.axis_rules.test_axis_rules import specs_of
from tests.support import W0

SIZE = 3 << 19
"""Elements, of which one uncounted copy in double precision is well over the allowance."""

KERNELS = [
    name
    for name, op in OPS.items()
    if callable(op.axes)
    and op.aliases is not True
    and not op.effects & (Effects.EXTERNAL | Effects.CUSTOM)
]


@pytest.fixture(scope="module")
def calls():
    scipy_for(np, "special"), scipy_for(np, "fft")  # or their import would count
    return calls_by_op(seeds=range(4))


def enlarged(op, operands, attrs):
    """Repeats a small call along the label that most of its operands have, if there is one."""
    rule, specs = op.axis_labels(specs_of(operands), attrs), specs_of(operands)
    results = Plan(op, specs, attrs, np).results
    pairs = list(zip((*specs, *results), (*rule.operands, *rule.results), strict=True))
    labels = [label for _, term in pairs for label in term if label is not WHOLE]
    if not labels or not all(x.known for x in results):
        return None
    label = max(labels, key=labels.count)
    times = SIZE // max(max(x.size for x, term in pairs if label in term), 1)

    def repeats(term):
        return [times if each == label else 1 for each in term]

    if "shape" in attrs:
        attrs = attrs | {
            "shape": tuple(
                np.multiply(
                    attrs["shape"], repeats(rule.results[0]), dtype=int, casting="unsafe"
                ).tolist()
            )
        }
    terms = zip(operands, rule.operands, strict=True)
    return [np.tile(x, repeats(term)) if label in term else x for x, term in terms], attrs


def check(op, operands, attrs):
    plan = Plan(op, specs_of(operands), attrs, np)
    values = [Cell(np.array(x), UNLIMITED) if type(x) is Held else x for x in operands]
    needs = plan.needs(values)
    tracemalloc.start()
    try:
        with np.errstate(all="ignore"):
            plan.run(values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= needs + ALLOWANCE, f"{op.name} of {specs_of(operands)}, {attrs}"


@pytest.mark.parametrize("name", KERNELS)
def test_an_op_keeps_to_what_it_states(name, calls):
    large = (enlarged(OPS[name], *call) for call in calls.get(name, []))
    if call := next(filter(None, large), None):
        check(OPS[name], *call)


def line(dtype, size=2 * SIZE):
    return np.resize(np.random.default_rng(0).permutation(2000).astype(dtype), size)


ALL = {"axis": None, "keepdims": False}
SORTED = {"axis": 0, "descending": True, "stable": True}
ALONG = {"axes": (0,), "sizes": (None,), "norm": "ortho"}


@pytest.mark.parametrize(
    ("names", "make", "attrs"),
    [
        ("matmul", lambda: [line("int8").reshape(-1, 2048), line(F64, 2048)], {}),
        ("matmul vecdot", lambda: [line("float16"), line(F64)], {}),
        ("sort", lambda: [line("float16")], SORTED),
        ("sort argsort", lambda: [line(F64, SIZE)], SORTED),
        ("unique", lambda: [np.arange(SIZE)], {"inverse": False, "counts": True}),
        ("unique", lambda: [np.arange(SIZE)], {"inverse": True, "counts": True}),
        ("isin", lambda: [line(F64, 9), line(F64)], {"invert": False}),
        ("median var mean", lambda: [line("int16")], ALL),
        ("sum var", lambda: [line(F64).reshape(24, -1)], {"axis": 0}),
        ("argmax", lambda: [line(F64).reshape(-1, 2048)], {"axis": 0, "keepdims": False}),
        ("cumulative_sum", lambda: [line("int8")], {"axis": 0, "include_initial": True}),
        ("diff", lambda: [line(F64)], {"axis": 0, "n": 3}),
        ("softmax log_softmax direction", lambda: [line("int8")], {"axis": (0,)}),
        ("fft rfft irfft", lambda: [line(F32, SIZE // 3)], ALONG),
        ("searchsorted", lambda: [np.arange(2 * SIZE, dtype="int32"), 0.5], {"side": "left"}),
        ("gather", lambda: [line(F64, 2000), line("int16")], {"pattern": ("index",)}),
        ("gather", lambda: [line(F64), line(bool)], {"pattern": ("index",)}),
        ("nonzero", lambda: [line(bool).reshape(-1, 2048)], {}),
        ("linspace", lambda: [0, 1], {"num": 2 * SIZE, "endpoint": True, "dtype": F32}),
        (
            "random_permutation random_integers",
            lambda: [0, 1],
            {"shape": (2 * SIZE,), "dtype": np.dtype("int32")},
        ),
        ("svd", lambda: [line(F32).reshape(-1, 16)], {"full_matrices": False}),
    ],
)
def test_so_does_a_call_that_casts_or_cannot_be_cut(names, make, attrs):
    for name in names.split():
        more = [0, 9] * (name == "random_integers")
        check(OPS[name], make() + more, attrs | ({"axis": 0} if name == "vecdot" else {}))


def test_a_worker_casts_in_parts_and_refuses_temporaries_that_do_not_fit():
    with (
        fh.LocalCluster(1, threads=2, memory_limit=40 << 20) as cluster,
        fh.connect(cluster),
        fh.device(W0),
    ):
        wide = fh.ones((4096, 4096), dtype=fh.int8) @ fh.ones(4096)  # 128 MiB, if it is cast whole
        assert wide.min() == wide.max() == 4096
        with pytest.raises(MemoryError):
            fh.linalg.svdvals(fh.ones((2048, 2048), dtype=fh.float32))


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def peaks_of_lapack():
    """Prints the ops that outgrow their plans, by resident memory, which has LAPACK's too."""
    square = np.random.default_rng(0).standard_normal((1200, 1200)) + 99 * np.eye(1200)
    long = square.reshape(-1, 400)
    square @ square  # BLAS keeps its buffers
    for name, operands, attrs in [
        ("solve", [square, square], {}),
        ("inv", [square.astype(F32)], {}),
        ("slogdet", [square], {}),
        ("cholesky", [square], {"upper": True}),
        ("eigh", [square], {}),
        ("qr", [long], {"mode": "reduced"}),
        ("svd", [square], {"full_matrices": True}),
        ("svd", [long], {"full_matrices": False}),
        ("pinv", [long, 0.0], {}),
        ("fft", [square.ravel()[:500_009]], ALONG),
        ("irfftn", [square * 1j], {"axes": (0, 1), "sizes": (None, None), "norm": "ortho"}),
    ]:
        plan = Plan(OPS[name], specs_of(operands), attrs, np)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        plan.run(operands)
        if (peak := resident("VmHWM") - before) > plan.nbytes + ALLOWANCE:
            print(name, specs_of(operands), peak, plan.nbytes)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_so_do_libraries_with_memory_of_their_own(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that what is freed leaves at once
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    code = f"import scipy.fft, {__name__} as test; test.peaks_of_lapack()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("", "")
