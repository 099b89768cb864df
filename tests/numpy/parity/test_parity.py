"""Everything that NumPy also has gives NumPy's values, dtypes, views and errors."""

import ast
import functools
import re

import numpy as np
import pytest

import farhand as fh
from tests.numpy import table
from tests.numpy.parity import calls, namespace_calls
from tests.numpy.parity.differences import is_known
from tests.numpy.parity.trials import Trial
from tests.support import W0

pytestmark = pytest.mark.filterwarnings("ignore")  # NumPy's own, about edge values

FAMILIES = calls.FAMILIES | namespace_calls.FAMILIES
CALLS = [call for family in FAMILIES.values() for call in family]

FUNCTION = re.compile(r"(xp|np)\.[\w.]+")

# What `CALLS` reaches by syntax, or by a built-in function.
SYNTAX = {
    "add": "x + y",
    "sub": "x - y",
    "mul": "x * y",
    "truediv": "x / y",
    "floordiv": "x // y",
    "mod": "x % y",
    "pow": "x ** y",
    "and": "x & y",
    "or": "x | y",
    "xor": "x ^ y",
    "lshift": "x << y",
    "rshift": "x >> y",
    "matmul": "x @ y",
    "divmod": "divmod(x, y)",
    "lt": "x < y",
    "le": "x <= y",
    "gt": "x > y",
    "ge": "x >= y",
    "eq": "x == y",
    "ne": "x != y",
    "neg": "-x",
    "pos": "+x",
    "invert": "~x",
    "abs": "abs(x)",
    "bool": "bool(x)",
    "int": "int(x)",
    "float": "float(x)",
    "complex": "complex(x)",
    "index": "operator.index(x)",
    "len": "len(x)",
    "iter": "list(x)",
    "contains": "s in x",
    "getitem": "x[k]",
    "setitem": "x[k] = s",
    "array": "np.asarray(x)",
    "copy": "copy.copy(x)",
    "deepcopy": "copy.deepcopy(x)",
    "dlpack": "xp.from_dlpack(x)",
    "reduce": "pickle.loads(pickle.dumps(x, 4))",
}

# These name devices and libraries, or are text.
INCOMPARABLE = {
    *("device", "to_device", "__dlpack_device__", "__array_namespace__"),
    *("__array_namespace_info__", "__array_function__", "__array_ufunc__"),
    *("__repr__", "__str__", "__format__", "__init__", "LinAlgError"),
}

# `test_namespace.py` has these.
CALLED_ELSEWHERE = {"fromfile", "load"}


def check_all(calls, seeds):
    found = []
    for call in calls:
        for seed in seeds:
            trial = Trial(call, seed, (np, fh, fh.numpy)[seed % 3])
            try:
                trial.check()
            except AssertionError as error:
                if not is_known(trial, error):
                    found.append(f"{trial}\n    {error}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_local_device(family):
    check_all(FAMILIES[family], range(4))


@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_worker(session, family):
    fh.set_default_device(W0)
    # NumPy never lets go of the operands of a ufunc's method that has raised.
    check_all(
        [call for call in FAMILIES[family] if not re.search(r"\.(reduce|accumulate)", call)], [10]
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_dtype_in_each_namespace(family):
    check_all(FAMILIES[family], range(57))


def test_numpy_takes_every_call_for_some_operands():
    assert not [call for call in CALLS if all(Trial(call, n, np).numpy.error for n in range(99))]


@functools.cache
def spelled():
    """Returns each dotted name in the calls, such as "xp.linalg.inv" and "x.sum"."""
    nodes = (node for call in CALLS for node in ast.walk(ast.parse(call)))
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}


@pytest.mark.parametrize(
    ("prefix", "ours", "theirs"),
    [("xp", fh, np), ("xp.linalg", fh.linalg, np.linalg), ("xp.fft", fh.fft, np.fft)],
)
def test_every_shared_function_is_called(prefix, ours, theirs):
    shared = {name for name in ours.__all__ if hasattr(theirs, name)} - INCOMPARABLE
    callables = {name for name in shared if callable(getattr(ours, name))}
    assert not {name for name in callables if f"{prefix}.{name}" not in spelled()}
    for name in shared - callables - {"fft", "linalg", "random", "testing", "nan"}:
        assert getattr(ours, name) == getattr(theirs, name)


def test_every_function_of_numpys_that_stays_on_the_device_is_called():
    names = (name for name in spelled() if FUNCTION.fullmatch(name))
    called = [eval(name, {"xp": np, "np": np}) for name in names]
    names = [name for name in table.on_the_device() if name not in CALLED_ELSEWHERE]
    assert not [name for name in names if table.find(np, name) not in called]


def test_every_shared_method_and_operator_is_called():
    own = {name for kind in fh.Tensor.__mro__[:-1] for name in vars(kind)}
    shared = {name for name in own if callable(getattr(fh.Tensor, name)) or name[0] != "_"}
    covered = {name.rpartition(".")[2] for name in spelled() if not FUNCTION.fullmatch(name)}
    covered.add("__imatmul__")  # as `r @= m`
    for name, call in SYNTAX.items():
        forms = {name: call, f"r{name}": call.translate(str.maketrans("xy", "yx"))}
        forms[f"i{name}"] = call.replace(" y", "= y")
        covered |= {f"__{method}__" for method, form in forms.items() if form in CALLS}
    assert sorted(shared.intersection(dir(np.ndarray)) - covered - INCOMPARABLE) == []
