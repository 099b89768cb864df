"""Sorts NumPy's public functions by where they run. As a script, it rewrites the docs' table."""

import inspect
import operator
import textwrap

import numpy as np

import farhand.numpy as ours
from tests.pages import ROOT

PAGE = ROOT / "docs" / "numpy.md"
HEADING = "## Where each function runs\n"

MODULES = {
    "": np.__all__,
    "linalg.": np.linalg.__all__,
    "fft.": np.fft.__all__,
    "random.": np.random.__all__,
    "random.Generator.": [name for name in dir(np.random.Generator) if name[0] != "_"],
    "emath.": np.emath.__all__,
    "lib.stride_tricks.": ["as_strided", "sliding_window_view"],
}

NUMERIC_IN_THE_CLIENT = {
    "They call a Python function for each element or row": "apply_along_axis frompyfunc vectorize",
    "They give a `matrix`, a subclass of NumPy's array": "asmatrix bmat",
}

# These compute nothing on arrays of numbers, so they are no part of the share.
NOT_NUMERIC = {
    "They make text or bytes, or write a file of the client's": """array2string array_repr array_str
        base_repr binary_repr format_float_positional format_float_scientific random.bytes
        random.Generator.bytes save savetxt savez savez_compressed""",
    "They are for dates or records, which tensors don't hold": """busday_count busday_offset
        datetime_as_string datetime_data fromregex is_busday isnat""",
    "They take no array's values": """broadcast_shapes get_include get_printoptions getbufsize
        geterr geterrcall info issubdtype iterable mintypecode printoptions promote_types
        set_printoptions setbufsize seterr seterrcall show_config show_runtime test typename""",
    "It iterates in Python": "nested_iters",
}


def find(namespace, name):
    return operator.attrgetter(name)(namespace)


def functions():
    names = (prefix + name for prefix, names in MODULES.items() for name in sorted(names))
    found = [x for x in names if callable(find(np, x)) and not inspect.isclass(find(np, x))]
    return [name for name in (*found, "vectorize") if not name.startswith("__")]


def explained(reasons):
    return {name for names in reasons.values() for name in names.split()}


def on_the_device():
    """Returns the functions that have no reason to be elsewhere, but for the random ones."""
    others = explained(NUMERIC_IN_THE_CLIENT | NOT_NUMERIC)
    return [name for name in functions() if name not in others and not name.startswith("random.")]


def absent():
    def is_absent(name):
        try:
            return find(ours, name) is None
        except AttributeError:
            return True

    return list(filter(is_absent, functions()))


def numeric():
    return [name for name in functions() if name not in explained(NOT_NUMERIC)]


def section():
    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    device = [name for name in numeric() if name not in explained(NUMERIC_IN_THE_CLIENT)]
    version = ".".join(np.__version__.split(".")[:2])
    summary = (
        f"NumPy {version} has {len(functions())} public functions, of which {len(numeric())} are "
        f"numeric. Of those, {len(device)} ({len(device) / len(numeric()):.0%}) run on the device. "
        f"Absent: {listed(absent()) or 'none'}. `python -m tests.numpy.table` writes this section."
    )
    rows = ["| In the client | Why |", "|---|---|"]
    for reason, names in (NUMERIC_IN_THE_CLIENT | NOT_NUMERIC).items():
        rows.append(f"| {listed(names.split())} | {reason} |")
    rows += ["", "| In | On the device |", "|---|---|"]
    for prefix in MODULES:
        names = [name.removeprefix(prefix) for name in device if name.startswith(prefix)]
        rows.append(f"| `{('np.' + prefix)[:-1]}` | {listed(x for x in names if '.' not in x)} |")
    return "\n".join([HEADING, textwrap.fill(summary, 120), "", *rows, ""])


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + section())
