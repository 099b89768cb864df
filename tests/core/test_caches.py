"""What is remembered about ops takes a bounded number of bytes."""

import gc
import tracemalloc

import farhand as fh
from farhand_core.memory.caches import Cache
from tests.support import W0


def test_large_keys_push_out_only_each_other():
    cache = Cache()
    cache.add(("small",), 1)
    for number in range(50):
        cache.add((number, "x" * 100_000), 2)
    assert cache.get(("small",)) == 1
    assert [key[0] for key in cache] == ["small", *range(40, 50)]
    cache.add(huge := (0,) * 100_000, 3)
    assert list(cache) == [("small",), huge]


def test_small_keys_are_bounded_too():
    cache = Cache()
    for number in range(20_000):
        cache.add((number,), number)
    assert 4096 < len(list(cache)) < 10_000 and cache.get((19_999,)) == 19_999


def test_stacking_a_growing_history_under_a_tape_leaves_little():
    x = fh.ones(1)
    tracemalloc.start()
    try:
        for count in range(500, 530):
            with fh.GradientTape() as tape:
                tape.watch(x)
                fh.stack([x] * count)
        del tape
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2 << 20
    finally:
        tracemalloc.stop()


def test_a_worker_is_left_few_large_templates_and_keeps_its_functions(session):
    x = fh.ones(1, device=W0)
    total = fh.function(lambda *parts: fh.sum(fh.stack(parts)))
    parts = [x + 0 for _ in range(100)]
    total(*parts)
    functions = [key for key in x.device._templates if key[0].definition]
    for count in range(2000, 2040):
        fh.stack([x] * count)
    assert len([key for key in x.device._templates if key[0].name == "stack"]) < 20
    assert functions and all(map(x.device._templates.get, functions))
