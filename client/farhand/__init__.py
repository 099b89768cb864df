"""Farhand: NumPy on other machines."""

import typing

from farhand import collectives, errors
from farhand._creation import asarray
from farhand._device import Device, TensorHandle
from farhand._connect import connect
from farhand._fetch import fetch
from farhand._local_cluster import LocalCluster
from farhand._manager import ImmediateExecutionDistributedManager
from farhand._session import Session
from farhand_core import dtypes
from farhand_core.cluster_spec import ClusterSpec
from farhand_core.tls import TLS
from farhand._names_arrays import *
from farhand._names_autodiff import *
from farhand._names_clusters import *
from farhand._names_functions import *
from farhand._names_insight import *
from farhand._names_io import *
from farhand._names_maths import *
from farhand._names_nn import *
from farhand._operation import Operation, apply_op
from farhand._custom_devices import CustomDevice, CustomHandle, register_custom_device, unregister_custom_device
from farhand._parallel import ParallelDevice
from farhand._scope import device, find_device, set_default_device
from farhand._tensor import Tensor
from farhand_core.specs import TensorSpec

__version__ = "0.1.0"

if typing.TYPE_CHECKING:
    bfloat16: dtypes.DType
else:

    def __getattr__(name: str) -> object:
        if name == "bfloat16":
            return dtypes.load_bfloat16()
        raise AttributeError(f"module 'farhand' has no attribute {name!r}")


__all__ = [
    "Device",
    "Operation",
    "Tensor",
    "TensorHandle",
    "TensorSpec",
    "apply_op",
    "asarray",
    "device",
    "errors",
    "fetch",
    "set_default_device",
]
