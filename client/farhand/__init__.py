"""Farhand: NumPy on other machines. This module is itself an Array API namespace."""

import importlib as _importlib
import sys as _sys
import typing as _typing
from math import e, inf, nan, pi

from farhand import collectives, errors, fft, linalg, nn, optim, random
from farhand._array.comparison import allclose, array_equal, isclose
from farhand._array.creation import (
    arange,
    array,
    asarray,
    asarray_async,
    diag,
    empty,
    empty_like,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    meshgrid,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from farhand._array.data_types import astype, can_cast, finfo, iinfo, isdtype, result_type
from farhand._array.distributions import cov, histogram
from farhand._array.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    conj,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    imag,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    nan_to_num,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    power,
    real,
    reciprocal,
    remainder,
    round,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
)
from farhand._array.inspection import __array_namespace_info__
from farhand._array.manipulation import (
    array_split,
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    concat,
    concatenate,
    expand_dims,
    flip,
    hstack,
    moveaxis,
    pad,
    permute_dims,
    repeat,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    tile,
    transpose,
    unstack,
    vstack,
)
from farhand._array.products import (
    dot,
    einsum,
    matmul,
    matrix_transpose,
    outer,
    tensordot,
    trace,
    vecdot,
)
from farhand._array.quantiles import percentile, quantile
from farhand._array.searching import (
    argmax,
    argmin,
    bincount,
    count_nonzero,
    nonzero,
    searchsorted,
    take,
    take_along_axis,
    where,
)
from farhand._array.sets import (
    isin,
    unique,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from farhand._array.sorting import argsort, sort, top_k
from farhand._array.statistics import (
    all,
    any,
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    diff,
    max,
    mean,
    median,
    min,
    prod,
    std,
    sum,
    var,
)
from farhand._autodiff.checks import check_gradients
from farhand._autodiff.custom import custom_gradient, stop_gradient
from farhand._autodiff.forward import ForwardAccumulator
from farhand._autodiff.functional import grad, jvp, value_and_grad, vjp
from farhand._autodiff.remat import remat
from farhand._autodiff.tape import GradientTape
from farhand._base import late as _late
from farhand._base.hints import missing_attribute as _missing_attribute
from farhand._cluster.connect import connect, connect_async
from farhand._cluster.local_cluster import LocalCluster
from farhand._cluster.manager import ImmediateExecutionDistributedManager
from farhand._cluster.session import Session
from farhand._devices.custom import (
    CustomDevice,
    CustomHandle,
    register_custom_device,
    unregister_custom_device,
)
from farhand._devices.parallel import ParallelDevice
from farhand._libraries import hooks as _hooks
from farhand._runtime.device import Device, TensorHandle
from farhand._runtime.scope import device, find_device, set_default_device
from farhand._runtime.status import deferred_errors
from farhand._tensor.custom_ops import register_op
from farhand._tensor.fetch import fetch, fetch_async
from farhand._tensor.operation import Operation, apply_op
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand._training.nests import tree_leaves, tree_map
from farhand_core import dtypes as _dtypes
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.dtypes import bool_ as bool
from farhand_core.dtypes import (
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from farhand_core.net import versions as _versions
from farhand_core.net.tls import TLS
from farhand_core.specs import TensorSpec

__version__ = _versions.OWN.release
__array_api_version__ = "2025.12"

newaxis = None

_late.xp = _sys.modules[__name__]
_hooks.install()

if _typing.TYPE_CHECKING:
    from farhand import graphs, io, testing
    from farhand import numpy as numpy  # not in `__all__`, where `import *` would hide NumPy
    from farhand._array.blocks import map_blocks
    from farhand._cluster.ray_cluster import RayCluster
    from farhand._cluster.ssh_cluster import SSHCluster
    from farhand._files.checkpoint import Checkpoint
    from farhand._functions.flow import cond, while_loop
    from farhand._functions.function import function
    from farhand._functions.printing import debug_print
    from farhand._profiling import profile
    from farhand._scheduling.scheduler import Scheduler
    from farhand._sharding.mesh import Mesh
    from farhand._transforms.mapping import hessian, jacobian, vmap
    from farhand._transforms.scanning import scan
    from farhand.numpy import logspace
    from farhand_core.graphs.optimizer import register_optimizer, unregister_optimizer

    bfloat16: _dtypes.DType
    _call_function: _typing.Callable[..., object]
    _call_ufunc: _typing.Callable[..., object]
else:
    # A cold start shouldn't pay for these, so each loads on first use.
    _LAZY = {
        "Checkpoint": "farhand._files.checkpoint",
        "Mesh": "farhand._sharding.mesh",
        "RayCluster": "farhand._cluster.ray_cluster",
        "SSHCluster": "farhand._cluster.ssh_cluster",
        "Scheduler": "farhand._scheduling.scheduler",
        "_call_function": "farhand.numpy._routing",
        "_call_ufunc": "farhand.numpy._ufunc",
        "cond": "farhand._functions.flow",
        "debug_print": "farhand._functions.printing",
        "function": "farhand._functions.function",
        "hessian": "farhand._transforms.mapping",
        "jacobian": "farhand._transforms.mapping",
        "scan": "farhand._transforms.scanning",
        "vmap": "farhand._transforms.mapping",
        "graphs": "farhand.graphs",
        "io": "farhand.io",
        "logspace": "farhand.numpy",
        "map_blocks": "farhand._array.blocks",
        "numpy": "farhand.numpy",
        "profile": "farhand._profiling",
        "register_optimizer": "farhand_core.graphs.optimizer",
        "testing": "farhand.testing",
        "unregister_optimizer": "farhand_core.graphs.optimizer",
        "while_loop": "farhand._functions.flow",
    }

    def __getattr__(name: str) -> object:
        if name == "bfloat16":
            value = _dtypes.load_bfloat16()
        elif name in _LAZY:
            module = _importlib.import_module(_LAZY[name])
            is_module = module.__name__ == f"farhand.{name}"
            value = module if is_module else getattr(module, name.removeprefix("_"))
        else:
            raise _missing_attribute(name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "TLS",
    "Checkpoint",
    "ClusterSpec",
    "CustomDevice",
    "CustomHandle",
    "Device",
    "ForwardAccumulator",
    "GradientTape",
    "ImmediateExecutionDistributedManager",
    "LocalCluster",
    "Mesh",
    "Operation",
    "ParallelDevice",
    "RayCluster",
    "SSHCluster",
    "Scheduler",
    "Session",
    "SparseGradient",
    "Tensor",
    "TensorHandle",
    "TensorSpec",
    "Variable",
    "__array_namespace_info__",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "allclose",
    "any",
    "apply_op",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "array",
    "array_equal",
    "array_split",
    "asarray",
    "asarray_async",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bfloat16",
    "bincount",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "check_gradients",
    "clip",
    "collectives",
    "complex64",
    "complex128",
    "concat",
    "concatenate",
    "cond",
    "conj",
    "connect",
    "connect_async",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cov",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "custom_gradient",
    "debug_print",
    "deferred_errors",
    "device",
    "diag",
    "diff",
    "divide",
    "dot",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "errors",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "fetch",
    "fetch_async",
    "fft",
    "find_device",
    "finfo",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "function",
    "grad",
    "graphs",
    "greater",
    "greater_equal",
    "hessian",
    "histogram",
    "hstack",
    "hypot",
    "iinfo",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "io",
    "isclose",
    "isdtype",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "jacobian",
    "jvp",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logspace",
    "map_blocks",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "median",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "nan_to_num",
    "negative",
    "newaxis",
    "nextafter",
    "nn",
    "nonzero",
    "not_equal",
    "ones",
    "ones_like",
    "optim",
    "outer",
    "pad",
    "percentile",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "power",
    "prod",
    "profile",
    "quantile",
    "random",
    "real",
    "reciprocal",
    "register_custom_device",
    "register_op",
    "register_optimizer",
    "remainder",
    "remat",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "scan",
    "searchsorted",
    "set_default_device",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "testing",
    "tile",
    "top_k",
    "trace",
    "transpose",
    "tree_leaves",
    "tree_map",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unregister_custom_device",
    "unregister_optimizer",
    "unstack",
    "value_and_grad",
    "var",
    "vecdot",
    "vjp",
    "vmap",
    "vstack",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]
