"""A traced function follows what its Python function reads from outside, and no more than that."""

import argparse
import collections
import copy
import cProfile
import ctypes
import dataclasses
import datetime
import functools
import importlib.util
import io
import itertools
import logging
import operator
import os
import queue
import random
import sys
import time
import types
import weakref

import numpy as np
import pytest

import farhand as fh
from farhand._functions import guards, outside
from farhand.errors import InvalidArgumentError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error")

SCALE = 1.0


def scaled(x):
    return x * SCALE


@dataclasses.dataclass
class Config:
    scale: float = 1.0

    @property
    def again(self):
        return self

    def __call__(self):
        return self.scale

    def __getitem__(self, name):
        return getattr(self, name)


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 1.0


class Inherited:
    scale = 1.0


def follows(read, change):
    """Checks that `read()` goes from 1 to 2, with one trace for each."""
    f = fh.function(lambda x: x * read())
    one = fh.asarray(1.0)
    assert [float(f(one)), float(f(one))] == [1, 1]
    change()
    assert [float(f(one)), float(f(one)), f.trace_count] == [2, 2, 2]


def test_a_global_of_a_function_that_it_calls(monkeypatch):
    follows(lambda: scaled(1), lambda: monkeypatch.setitem(globals(), "SCALE", 2.0))


@pytest.mark.parametrize("make", [float, np.array, fh.asarray, fh.Variable])
def test_a_name_that_is_bound_again(make):
    w = make(1.0)

    def change():
        nonlocal w
        w = make(2.0)

    follows(lambda: w, change)


@pytest.mark.parametrize(
    "read",
    [
        lambda c: c.scale,
        lambda c: c.again.scale,
        lambda c: c(),
        lambda c: c["scale"],
        lambda c: vars(c)["scale"],
        lambda c: getattr(c, "scale", 0),
        lambda c: dataclasses.asdict(c)["scale"],
        lambda c: dataclasses.replace(c).scale,
        lambda c: sum(each.scale for each in [c]),
        lambda c: (c if c else None).scale,
        lambda c: types.SimpleNamespace(inner=c).inner.scale,
        lambda c: fh.cond(fh.asarray(True), lambda: c.scale, lambda: 0.0),
        lambda c: fh.grad(lambda x: x * c.scale)(1.0),
        fh.function(lambda c: fh.asarray(c.scale)),
    ],
)
def test_an_attribute_however_it_is_reached(read):
    config = type("Hashable", (Config,), {"__hash__": object.__hash__})()
    read(config)  # so that a traced one has its trace already
    follows(functools.partial(read, config), lambda: setattr(config, "scale", 2.0))


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        Inherited,
        lambda: type("Class", (Inherited,), {}),
        lambda: argparse.Namespace(scale=1.0),
        lambda: types.ModuleType("settings"),
    ],
)
def test_an_attribute_of_any_kind_of_object(make):
    owner = make()
    follows(lambda: getattr(owner, "scale", 1.0), lambda: setattr(owner, "scale", 2.0))


@pytest.mark.parametrize("read", [lambda c: c[0], lambda c: c[int("0")]])
@pytest.mark.parametrize(
    "make",
    [
        list,
        np.array,
        fh.asarray,
        collections.deque,
        collections.UserList,
        lambda x: dict(enumerate(x)),
        lambda x: collections.ChainMap(dict(enumerate(x))),
        lambda x: np.array(x * 4)[::2],
        lambda x: np.array(x, fh.bfloat16),
    ],
)
def test_an_item(make, read):
    items = make([1.0])
    follows(lambda: read(items), lambda: items.__setitem__(0, 2.0))


def test_other_things_that_can_change(monkeypatch):
    layers, flag = [Config()], fh.asarray([1.0])
    follows(lambda: len(layers), lambda: layers.append(Config(0.0)))
    follows(lambda: sum(layer() for layer in layers), lambda: setattr(layers[1], "scale", 1.0))
    follows(lambda: flag.item(), lambda: flag.__iadd__(1))
    follows(lambda: float(os.environ.get("SCALE", "1")), lambda: monkeypatch.setenv("SCALE", "2"))
    model = Config()
    follows(lambda: model(), lambda: monkeypatch.setattr(Config, "__call__", lambda self: 2.0))


def test_reads_that_name_no_owner(monkeypatch):
    class Base:
        scale = 1.0

    class Derived(Base):
        scale = 0.0

        def inherited(self):
            return super().scale

    def matched():
        match config:
            case Config(scale):
                return scale

    config, line = Config(), np.poly1d([1.0])
    follows(Derived().inherited, lambda: setattr(Base, "scale", 2.0))
    follows(matched, lambda: setattr(config, "scale", 2.0))
    follows(lambda: line(0.0), lambda: line.__setitem__(0, 2.0))
    follows(lambda: globals()["SCALE"], lambda: monkeypatch.setitem(globals(), "SCALE", 2.0))


def test_a_module_that_the_body_imports(monkeypatch):
    monkeypatch.setitem(sys.modules, "some_settings", module := types.ModuleType("some_settings"))
    module.SCALE = 1.0

    def read():
        from some_settings import SCALE

        return SCALE

    follows(read, lambda: setattr(module, "SCALE", 2.0))


def test_a_large_array_is_checked_by_its_checksum_unless_it_is_read_only(monkeypatch):
    monkeypatch.setattr(guards, "MAX_COPIED_BYTES", 1 << 20)
    table = np.ones(200_000)
    with pytest.warns(UserWarning, match="large array table"):
        follows(lambda: table[-1], lambda: table.__setitem__(-1, 2.0))
    table[-1], table.flags.writeable = 1, False
    f = fh.function(lambda: fh.asarray(table[-1]))
    assert [float(f()), float(f()), f.trace_count] == [1, 1, 1]
    table.flags.writeable = True
    table[-1] = 2
    with pytest.warns(UserWarning, match="large array table"):
        assert float(f()) == 2


def test_a_flag_that_goes_back_and_forth_keeps_both_traces(device):
    class Model:
        training = True

        @fh.function
        def __call__(self, x):
            return fh.nn.dropout(x, training=self.training)

    model = Model()
    for model.training in [True, False] * 3:
        assert bool(fh.all(model(fh.ones(64)) == 1)) != model.training
    assert model.__call__.trace_count == 2


def test_what_the_body_does_not_read_makes_no_new_trace():
    log, data, table = [], np.zeros(5), {"used": 2.0, "unused": 0}

    class Trainer:
        def __init__(self):
            self.model = types.SimpleNamespace(loss=fh.square)

        @fh.function
        def step(self, x):
            log.append("traced")
            logging.getLogger(__name__).debug("traced")
            return self.model.loss(x) * table["used"] / len(data) + fh.random.normal() * np.zeros(
                ()
            )

    trainer = Trainer()
    for step in range(4):
        trainer.loss = trainer.step(fh.asarray(5.0))
        table["unused"], table["used"], data[:] = step, float("2"), np.random.normal()
    assert (float(trainer.loss), log) == (10, ["traced"])


def test_a_cache_or_a_leftover_tensor_costs_one_more_trace():
    class Layer:
        @functools.cached_property
        def table(self):
            return np.arange(2.0)

        def __call__(self, x):
            self.hidden = [x + self.table]
            return self.hidden[0]

    f = fh.function(Layer())
    assert [f(fh.asarray(1.0)).tolist() for _ in range(5)] == [[1, 2]] * 5
    assert f.trace_count == 2


def python_generator():
    yield from itertools.count()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: np.random.normal(),
        lambda: lambda: random.random(),
        lambda: lambda: np.random.default_rng().normal(),
        lambda: lambda: random.Random().random(),
        lambda: lambda: fh.random.default_rng().normal(),
        lambda: np.random.default_rng(0).normal,
        lambda: np.random.RandomState(0).normal,
        lambda: random.Random(0).random,
        lambda: functools.partial(lambda it: next(it), itertools.count()),
        lambda: functools.partial(lambda it: next(it), python_generator()),
        lambda: [3.0, 2.0, 1.0].pop,
    ],
)
def test_a_draw_is_new_at_each_call_and_refused_in_a_loop(make):
    draw = make()
    f = fh.function(lambda x: x + draw())
    assert len({float(f(fh.asarray(0.0))) for _ in range(3)}) == 3
    draw = make()
    with pytest.raises(UnsupportedError, match="runs only while it is traced"):
        fh.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x + draw()), (0, 0.0))


def test_a_counter_counts_every_call_and_is_named():
    state = {"t": 0}

    @fh.function
    def step(x):
        state["t"] += 1
        return x / state["t"]

    with pytest.warns(UserWarning, match=r"since it changes .*state"):
        assert [float(step(fh.asarray(60.0))) for _ in range(5)] == [60, 30, 20, 15, 12]
    state["t"] = 0
    assert (float(step(fh.asarray(60.0))), state["t"]) == (60, 1)
    with pytest.raises(UnsupportedError, match=r"changes .*state"):
        fh.function(lambda x: fh.cond(x > 0, lambda: step(x), lambda: x))(fh.asarray(1.0))


def test_the_warning_names_a_value_that_keeps_changing():
    config = Config()
    f = fh.function(lambda x: x * config.scale)
    with pytest.warns(UserWarning, match=r"since config\.scale has changed"):
        for config.scale in range(5):
            assert int(f(fh.asarray(1))) == config.scale


def test_a_debugger_or_a_profiler_keeps_its_hook():
    config, before = Config(), sys.gettrace()
    hook = before or (lambda *_: None)
    sys.settrace(hook)
    try:
        follows(config, lambda: setattr(config, "scale", 2.0))
        f = fh.function(lambda: fh.asarray(config.scale))
        with cProfile.Profile():
            for config.scale in (3.0, 4.0):
                assert float(f()) == config.scale
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (fh.optim.SGD, {"learning_rate": 0.5, "weight_decay": 0.1}),
        (fh.optim.Adam, {"learning_rate": 0.5, "beta_1": 0.1, "beta_2": 0.5, "epsilon": 0.1}),
        (fh.optim.SGD, {"momentum": 0.5, "nesterov": True, "learning_rate": fh.Variable(0.3)}),
    ],
)
@pytest.mark.parametrize(
    "within",
    [
        lambda step: step(),
        lambda step: fh.function(step)(),
        lambda step: fh.while_loop(lambda i: i < 2, lambda i: step() or i + 1, 0),
    ],
)
def test_an_optimisers_settings(device, make, changes, within):
    def train(wrap):
        w, optimizer = fh.Variable([1.0, 2.0]), make(0.1)
        step = wrap(lambda: within(lambda: optimizer.apply(w * w / 10, w)))
        for name, value in [("weight_decay", 0), *changes.items()]:
            setattr(optimizer, name, value)
            step()
        return w.tolist(), step

    values, step = train(fh.function)
    assert values == train(lambda f: f)[0]
    assert step.trace_count == (4 if "momentum" in changes else 1)


def test_settings_that_the_body_sets_itself():
    def train(wrap):
        w, optimizer = fh.Variable(0.0), fh.optim.SGD(1.0)

        @wrap
        def step():
            for rate in (10.0, 100.0):
                optimizer.apply(-1.0, w)
                optimizer.learning_rate = rate

        for _ in range(3):
            step()
        optimizer.learning_rate = 1000.0
        step()
        return float(w), optimizer.learning_rate

    assert train(fh.function) == train(lambda f: f) == (1241, 100)


def test_a_scheduled_function_follows_changes_too(session):
    config = Config()

    def f(x):
        return x * config.scale + np.random.default_rng(0).integers(1)

    with fh.Scheduler() as scheduler:
        for config.scale in (1.0, 2.0, 3.0):
            assert scheduler.submit(f, np.float64(1)).result() == config.scale


def test_each_call_returns_objects_of_its_own():
    kept = np.zeros(2)
    f = fh.function(lambda: (np.zeros(2), Config(), kept))
    for _ in range(2):
        array, config, outside = f()
        assert (array.tolist(), config.scale, outside is kept) == ([0, 0], 1, True)
        array[0] = config.scale = 5
    assert f.trace_count == 1


def test_a_deep_copy_works_on_the_copied_model():
    class Model:
        def __init__(self):
            self.w = fh.Variable(3.0)
            self.forward = fh.function(self._forward)

        def _forward(self, x):
            return x * self.w

    model, one = Model(), fh.asarray(1.0)
    model.graph = model.forward.trace(one)
    twin = copy.deepcopy(model)
    twin.w.assign(4.0)
    assert [float(twin.forward(one)), float(model.forward(one))] == [4, 3]


@pytest.mark.parametrize("make", [dict, collections.OrderedDict, collections.UserDict])
def test_a_view_of_a_dict(make):
    scales = make(a=1.0)
    values = scales.values()
    follows(lambda: sum(values), lambda: scales.update(a=2.0))


@pytest.mark.parametrize("read", [lambda r: r[0]().scale, lambda r: r[1]["a"].scale])
def test_an_object_behind_a_weak_reference(read):
    owner = Inherited()
    references = weakref.ref(owner), weakref.WeakValueDictionary(a=owner)
    follows(lambda: read(references), lambda: setattr(owner, "scale", 2.0))


@pytest.mark.parametrize(
    "clock", [time.monotonic, lambda: time.time(), lambda: datetime.datetime.now().timestamp()]
)
def test_a_clock_is_read_at_each_call(clock):
    f = fh.function(lambda: fh.asarray(clock()))
    f()
    assert clock() <= float(f()) <= clock()


@pytest.mark.parametrize("specs", [None, [fh.TensorSpec((), "float64")]])
@pytest.mark.parametrize("is_nested", [False, True])
def test_adding_to_a_scalar_argument_rebinds_it(specs, is_nested):
    @fh.function(input_signature=specs)
    def advance(t):
        before = t
        t += 0.5
        return t + before

    f = fh.function(lambda t: advance(t)) if is_nested else advance
    t = fh.ones(2).sum()
    assert [float(f(t)), float(f(np.float64(2))), float(t), f.trace_count] == [4.5, 4.5, 2, 1]
    for array in fh.asarray(2.0), np.array(2.0):
        with pytest.raises(InvalidArgumentError, match="can't write to its arguments"):
            f(array)


def test_an_attribute_that_a_getter_from_outside_names():
    owner, get = Inherited(), operator.attrgetter("scale")
    follows(lambda: get(owner), lambda: setattr(owner, "scale", 2.0))


def test_a_number_that_a_c_object_holds():
    number = ctypes.c_double(1.0)
    follows(lambda: number.value, lambda: setattr(number, "value", 2.0))


def test_the_mask_of_an_array():
    array = np.ma.array([1.0, 1.0], mask=[False, True])
    follows(lambda: np.ma.filled(array, 0).sum(), lambda: array.mask.fill(False))


def test_an_open_file_and_a_queue_give_their_next_items():
    lines, numbers = io.StringIO("1\n2\n"), queue.SimpleQueue()
    numbers.put(1)
    numbers.put(2)
    for read in lambda: int(lines.readline()), lambda: numbers.get():
        f = fh.function(lambda read=read: fh.asarray(read()))
        assert [int(f()), int(f())] == [1, 2]


def test_a_module_of_the_users_is_followed_though_it_has_a_standard_ones_name(
    tmp_path, monkeypatch, request
):
    (path := tmp_path / "wave.py").write_text("SPEED = 2\ndef step(x): return x * SPEED")
    spec = importlib.util.spec_from_file_location("wave", path)
    spec.loader.exec_module(wave := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "wave", wave)
    outside.is_library.cache_clear()
    request.addfinalizer(outside.is_library.cache_clear)
    step, x = fh.function(wave.step), fh.asarray(1.0)
    assert float(step(x)) == 2
    wave.SPEED = 3
    assert float(step(x)) == 3
