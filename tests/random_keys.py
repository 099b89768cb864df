"""Random keys for `x[key]`."""

import numpy as np

from tests.oracle import pick


def random_slice(rng, size):
    start, stop = (pick(rng, [None, None, int(rng.integers(-size - 1, size + 2))]) for _ in "ab")
    return slice(start, stop, pick(rng, [None, None, 1, 2, -1, -2]))


def basic_key(rng, shape):
    """Returns ints, slices, `None` and `...` that are valid for `shape`."""
    key = [
        int(rng.integers(-size, size)) if size and rng.random() < 0.3 else random_slice(rng, size)
        for size in shape
    ]
    return _decorated(rng, key)


def advanced_key(rng, shape):
    """Returns a key that is likely to have integer arrays or masks, and to be valid."""
    key = []
    common = pick(rng, [(), (2,), (3,), (2, 3), (1,), (0,)])
    axis = 0
    while axis < len(shape):
        size, kind = shape[axis], rng.random()
        if kind < 0.2:
            covered = shape[axis : axis + rng.integers(3)]
            key.append(np.asarray(rng.random(covered) < 0.6))
            axis += len(covered)
            continue
        if kind < 0.6 and size:
            indices = rng.integers(-size, size, common[rng.integers(len(common) + 1) :])
            key.append(np.asarray(indices, dtype=pick(rng, [np.int64, np.int32, np.int8])))
        elif kind < 0.7 and size:
            key.append(int(rng.integers(-size, size)))
        else:
            key.append(random_slice(rng, size))
        axis += 1
    return _decorated(rng, key)


def _decorated(rng, key):
    if rng.random() < 0.3:
        start = rng.integers(len(key) + 1)
        key[start : start + rng.integers(3)] = [...]
    elif rng.random() < 0.3:
        del key[rng.integers(len(key) + 1) :]
    if rng.random() < 0.25:
        key.insert(rng.integers(len(key) + 1), None)
    return key[0] if len(key) == 1 and rng.random() < 0.5 else tuple(key)
