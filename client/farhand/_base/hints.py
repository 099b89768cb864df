"""What to tell someone who asks `farhand` for a name that another library has."""

import numpy as np

# What users of NumPy, torch and JAX look for first.
_OUR_NAMES = {
    "cat": "concat",
    "identity": "eye",
    "jit": "function",
    "load": "io.load",
    "ndarray": "Tensor",
    "save": "io.save",
    "tensor": "asarray",
}


def missing_attribute(name: str) -> AttributeError:
    """Returns the error for a name that `farhand` lacks, which leads to NumPy's if there is one."""
    message = f"module 'farhand' has no attribute {name!r}"
    theirs = vars(np).get(name)
    if name in _OUR_NAMES:
        message += f"; use farhand.{_OUR_NAMES[name]}"
    elif isinstance(theirs, np.ufunc | type(np.sum)):
        message += f"; use farhand.numpy.{name}"
    return AttributeError(message)
