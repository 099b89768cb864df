"""What each collective should give, in NumPy, and a look at what crosses a relay."""

import numpy as np

import farhand as fh
from tests.support import free_port

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "product": np.prod}


def worker(task):
    return f"/job:worker/task:{task}"


def expected(name, arrays, **attrs):
    count = len(arrays)
    match name:
        case "all_reduce":
            return [REDUCTIONS[attrs.get("op", "sum")](arrays, axis=0)] * count
        case "reduce_scatter":
            total = REDUCTIONS[attrs.get("op", "sum")](arrays, axis=0)
            return np.array_split(total, count, attrs.get("axis", 0))
        case "all_gather":
            return [np.concatenate(arrays, attrs.get("axis", 0))] * count
        case "broadcast":
            return [arrays[attrs.get("root", 0)]] * count
    pieces = [np.array_split(array, count, attrs.get("split_axis", 0)) for array in arrays]
    return [np.concatenate(own, attrs.get("concat_axis", 0)) for own in zip(*pieces, strict=True)]


def placed(arrays, devices):
    return [fh.asarray(a, device=d) for a, d in zip(arrays, devices, strict=True)]


def start_with_lane_relay(rig, **settings):
    """Starts a worker whose lane is behind a relay, and returns the relay."""
    port = free_port()
    relay = rig.relay(f"127.0.0.1:{port}")
    relay_port = int(relay.address.rpartition(":")[2])
    rig.start(1, relayed=True, lane_port=port, advertise_lane_port=relay_port, **settings)
    return relay
