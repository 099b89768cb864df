"""Functions built by hand, cut out of others, registered, saved and printed."""

import gc
import resource
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from farhand import TensorSpec, graphs
from farhand.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnsupportedError,
)
from farhand_core.graphs import ir
from farhand_core.ops.base.registry import OPS
from farhand_protos.v1 import function_pb2
from tests.support import W0, W1

SAMPLE = Path(__file__).parent / "version_1.function"
"""Written by format version 1. Every later release must still read it."""

ROWS = TensorSpec((None, 2), fh.float32)


def affine(offset=1.0):
    with graphs.FunctionBuilder("affine") as builder:
        x = builder.add_parameter(ROWS, "Input rows")
        w = builder.add_parameter(TensorSpec((2,), fh.float32), "Input rows")
        product = fh.Operation("matmul").add_inputs(x, w).execute()
        y = fh.tanh(product) + offset
    return builder.finalize(y, y, w)


def test_building_and_printing(device):
    f = affine()
    assert str(f) == (
        "def affine(input_rows: float32[?, 2], input_rows_1: float32[2]):\n"
        "    matmul: float32[?] = matmul(input_rows, input_rows_1)\n"
        "    tanh: float32[?] = tanh(matmul)\n"
        "    add: float32[?] = add(tanh, 1.0)\n"
        "    return add, add, input_rows_1"
    )
    assert [y.tolist() for y in f([[1, 1]], [2, -2])] == [[1], [1], [2, -2]]
    with pytest.raises(TypeError, match="takes 2 arguments, not 1"):
        f([[1, 1]])


def test_finalizing_spends_the_builder():
    builder = graphs.FunctionBuilder("empty")
    x = builder.add_parameter(ROWS)
    assert builder.finalize()(np.ones((1, 2), np.float32)) == ()
    for use in (builder.finalize, builder.__enter__, lambda: builder.add_parameter(ROWS), x.copy):
        with pytest.raises(FailedPreconditionError, match="empty"):
            use()
    with pytest.raises(InvalidArgumentError, match="not a name"):
        graphs.FunctionBuilder("two words")


def test_extracting_a_part(device):
    whole = affine()
    tail = whole.extract(["matmul"], ["add", "matmul"], name="tail")
    assert [node.op for node in tail.graph.nodes] == ["tanh", "add"]
    assert [y.tolist() for y in tail([0.0])] == [[1], [0]]
    with pytest.raises(InvalidArgumentError, match=r"need \['input_rows_1'\]"):
        whole.extract(["input_rows"], ["tanh"])
    with pytest.raises(InvalidArgumentError, match="twice"):
        whole.extract(["tanh", "tanh"], ["add"])
    with pytest.raises(NotFoundError, match="'sinh'"):
        whole.extract([], ["sinh"])


def test_a_part_keeps_its_captures_and_leaves_updates_out():
    v, other = fh.Variable(3.0), fh.asarray(2.0)

    def f(x):
        y = x * v
        v.assign_add(other)
        return y + other

    part = fh.function(f).trace(np.float64(0)).extract(["x"], ["multiply"])
    assert [float(part(2.0)[0]), float(v)] == [6, 3]


def test_registration_counts_and_the_last_removal_reaches_the_worker(session):
    x = fh.ones((1, 2), dtype=fh.float32, device=W0)

    def held():
        gc.collect()  # earlier tests had functions of this name
        return [op.name for op, *_ in x.device._templates].count("affine")

    graphs.register(affine())
    graphs.register(affine())
    with pytest.raises(AlreadyExistsError, match="different function"):
        graphs.register(affine(2.0))
    graphs.remove("affine")
    assert graphs.registered() == ["affine"]
    assert graphs.call("affine", x, [1, -1])[0].tolist() == [1]
    assert held() == 1
    graphs.remove("affine")
    assert (graphs.registered(), held()) == ([], 0)
    for use in (graphs.remove, graphs.call):
        with pytest.raises(NotFoundError, match="'affine'"):
            use("affine")


def test_saving_keeps_captured_values_and_makes_variables_arguments(device, tmp_path):
    small, large, count = fh.asarray([1.0, 2.0]), fh.ones(100_000), fh.Variable(0)

    @fh.custom_gradient
    def flipped(x):
        return x, lambda g: -g

    def f(x):
        count.assign_add(1)
        return flipped(x) * small + fh.sum(large), fh.random.normal()

    path = tmp_path / "f.function"
    fh.function(f).trace(TensorSpec((None,), fh.float64)).save(path)
    loaded, other = graphs.load(path), fh.Variable(10)
    (y, first), (_, second) = loaded([2.0], other), loaded([2.0], other)
    assert y.tolist() == [100_002, 100_004]
    assert float(first) != float(second)
    assert (int(count), int(other)) == (0, 12)
    assert fh.grad(lambda x: fh.sum(loaded(x, other)[0]))(np.ones(2)).tolist() == [-1, -2]
    with pytest.raises(TypeError, match="must be a variable"):
        loaded([2.0], fh.asarray(0))


def test_the_stored_sample_still_runs(device, tmp_path):
    """It doubles `x + [1, 2]` until the sum is 100, counts in a variable, and has a gradient."""
    sample, count = graphs.load(SAMPLE), fh.Variable(0)
    y, gradient, noise = sample([[1, 1], [2, 3]], count)
    assert y.tolist() == [[16, 24], [24, 40]]
    assert gradient.tolist() == [[2, 2], [4, 6]]
    assert (int(count), noise.shape) == (3, ())
    sample.save(tmp_path / "again")
    assert str(graphs.load(tmp_path / "again")) == str(sample)


def test_stored_ops_keep_their_names_attributes_and_meanings(device):
    """The file applies ops and their derivatives to constants. It gives each result, and then the
    value that was recorded for it. To change an op, give the new form another name or a default.
    """
    values = fh.fetch(graphs.load(SAMPLE.with_name("version_1_ops.function"))())
    assert len(values) == 370
    for computed, recorded in zip(values[::2], values[1::2], strict=True):
        np.testing.assert_allclose(computed, recorded, rtol=1e-5, atol=1e-7, strict=True)


def test_ops_that_came_with_the_second_format_keep_their_meanings(device):
    """The file is laid out as the one above, and also adds 5 to a variable's first element."""
    sample = graphs.load(SAMPLE.with_name("version_2_ops.function"))
    values = fh.fetch(sample(fh.Variable([1.0, 2.0])))
    assert len(values) == 30
    for computed, recorded in zip(values[::2], values[1::2], strict=True):
        np.testing.assert_allclose(computed, recorded, rtol=1e-9, strict=True)


def test_the_ops_of_the_numpy_namespace_keep_their_meanings(device):
    values = fh.fetch(graphs.load(SAMPLE.with_name("version_2_numpy_ops.function"))())
    assert len(values) == 40
    for computed, recorded in zip(values[::2], values[1::2], strict=True):
        np.testing.assert_allclose(computed, recorded, rtol=1e-9, strict=True)


def test_stored_folds_keep_their_meanings(device):
    """Two extremes that skip NaN, `fmax.accumulate`, and `maximum.reduceat` at 0 and 2."""
    found = graphs.load(SAMPLE.with_name("version_2_folds.function"))(np.array([2, 1, np.nan, 3]))
    np.testing.assert_equal(fh.fetch(list(found)), [3, 1, [2, 2, 2, 3], [2, np.nan]])


def test_a_stored_top_k_and_gelu_slope_keep_their_meanings(device):
    sample = graphs.load(SAMPLE.with_name("version_2_training.function"))
    positions, slopes = sample(np.array([0.0, 50, -50]))
    assert (positions.tolist(), slopes.tolist()) == ([1, 0], [0.5, 1, 0])


def test_stored_gradients_of_softmax_layer_norm_and_gelu_keep_their_meanings(device):
    sample = graphs.load(SAMPLE.with_name("version_2_pullbacks.function"))
    found = fh.fetch(list(sample(np.array([50.0, 50, -50, -50]), np.array([4.0, 0, 0, 0]))))
    np.testing.assert_allclose(found, [[1, -1, 0, 0], [0.04, -0.04, 0, 0], [4, 0, 0, 0]], atol=1e-9)


def test_a_stored_gradient_of_a_logarithm_keeps_its_meaning(device):
    """It gives the gradient of `log(x[x > 0])` twice: from a branch, and with `where`."""
    sample = graphs.load(SAMPLE.with_name("version_2_logarithm.function"))
    np.testing.assert_equal(fh.fetch(sample(np.array([2, -1, np.inf]))), [[0.5, 0, np.nan]] * 2)


def test_a_stored_gradient_of_an_exponential_keeps_its_meaning(device):
    """It gives the gradient of `log(exp(x))`."""
    sample = graphs.load(SAMPLE.with_name("version_2_exponential.function"))
    np.testing.assert_equal(sample(np.array([0.0, -1000]))[0].numpy(), [1, np.nan])


def test_a_stored_histogram_keeps_its_meaning(device):
    """It counts `x` into two equal bins, and its weights into those between 0, 1 and 4."""
    sample = graphs.load(SAMPLE.with_name("version_2_histogram.function"))
    found = sample(np.array([0.0, 1, 1, 4]), np.array([1.0, 2, 4, 8]))
    assert [y.tolist() for y in found] == [[3, 1], [0, 2, 4], [1, 14]]


def test_a_stored_gradient_of_a_correlation_leaves_out_what_is_masked(device):
    """It gives the gradient of `correlate(x, taps)[0]` by the taps."""
    sample = graphs.load(SAMPLE.with_name("version_2_correlate.function"))
    assert sample(np.array([1, 2, np.nan]), np.ones(2))[0].tolist() == [1, 2]


def test_a_stored_function_still_prints(capsys):
    (y,) = graphs.load(SAMPLE.with_name("version_2_print.function"))(np.array([1, 2]))
    assert y.tolist() == [2, 4] and capsys.readouterr().out == "x is [1 2]\n"


def test_stored_updates_draws_and_decompositions_still_load():
    """Their values can't be recorded, but loading checks each op's name, attributes and specs."""
    stored = graphs.load(SAMPLE.with_name("version_1_other_ops.function"))
    assert {"adam_step", "random_normal", "svd"} <= {node.op for node in stored.graph.nodes}


def test_a_stored_average_checks_its_weights():
    average = graphs.load(SAMPLE.with_name("version_1_average.function"))
    assert average(np.array([1.0, 5.0]), np.array([3.0, 1.0]))[0].item() == 2
    with pytest.raises(ZeroDivisionError):
        average(np.ones(2), np.array([1.0, -1.0]))[0].item()


def test_a_file_that_is_damaged_or_too_new_is_named(tmp_path):
    path, data = tmp_path / "bad.function", SAMPLE.read_bytes()
    for damaged in (b"", b"not a function", data[: len(data) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(InvalidArgumentError, match=r"bad\.function: the data is not"):
            graphs.load(path)
    message = function_pb2.Function.FromString(data)
    message.version = 3
    path.write_bytes(message.SerializeToString())
    with pytest.raises(UnsupportedError, match="format version 3"):
        graphs.load(path)


def test_stored_devices_ranks_dtypes_and_custom_gradients_keep_their_meanings(device):
    """It scales a variable by `sum(x)`, with the gradient's sign flipped, and gives constants."""
    sample, v = graphs.load(SAMPLE.with_name("version_1_forms.function")), fh.Variable([1.0, 2.0])
    scaled, gelu, standard, *rest = sample(np.ones((2, 2)), v)
    assert scaled.tolist() == [4, 8]
    assert fh.grad(lambda x: fh.sum(sample(x, v)[0]))(np.ones(2)).tolist() == [-3, -3]
    np.testing.assert_allclose(gelu, [-0.158808, 0, 0.841192], atol=1e-6)
    np.testing.assert_allclose(standard, [-1.224736, 0, 1.224736], atol=1e-6)
    assert [y.tolist() for y in rest[:4]] == [[-2, 0, 2], [1, 0, 2], [1, 0], [-1, 0, 1]]
    assert len({y.dtype for y in rest[4:]}) == 15
    assert all(y.tolist() == [0, 1] for y in rest[4:])


def test_every_op_that_a_file_can_hold_is_in_a_stored_sample():
    """A new op needs a new sample, since from its release on, users' files may have it."""
    samples = map(graphs.load, SAMPLE.parent.glob("*.function"))
    stored = {node.op for sample in samples for node in ir.walk(sample.graph.nodes)}
    modules = {name: op.infer.__module__ for name, op in OPS.items()}
    own = {name for name, module in modules.items() if module.startswith("farhand_core.")}
    untraced = [f"farhand_core.ops.{name}" for name in ("blocks", "files", "panels", "slices")]
    own = {name for name in own if modules[name] not in untraced}
    assert own - stored == {"deal", "variable", "variable_slot", "delete_variable"}


def test_a_part_keeps_the_updates_that_its_outputs_depend_on():
    v, other = fh.Variable(0.0), fh.Variable(0.0)

    def f(x):
        other.assign_add(x)
        v.assign_add(x)
        return v * 2

    part = fh.function(f).trace(np.float64(0)).extract(["x"], ["multiply"])
    assert [float(part(1.0)[0]), float(v), float(other)] == [2, 1, 0]


def with_draws_and_a_step():
    rng, w, optimizer = fh.random.Generator(7), fh.Variable([1.0, 2.0]), fh.optim.SGD(0.5)

    def f(x):
        optimizer.apply(fh.grad(lambda w: fh.sum(w * x))(w), w)
        fh.random.seed(3)
        return rng.normal(), fh.random.normal(), fh.nn.dropout(fh.ones(8), seed=rng)

    rng.normal()
    return fh.function(f).trace(np.zeros(2))


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_saved_function_keeps_its_generators_and_settings(device, tmp_path, is_stored):
    source, path = with_draws_and_a_step(), SAMPLE.with_name("version_2.function")
    if not is_stored:
        source.save(path := tmp_path / "f.function")
    loaded, w = graphs.load(path), fh.Variable([1.0, 2.0])
    for _ in range(2):
        assert [y.tolist() for y in loaded([1, 2], w)] == [y.tolist() for y in source([1, 2])]
    assert w.tolist() == [0, 0]


def test_a_saved_or_extracted_gradient_is_not_taken_for_each_component_alone(session, tmp_path):
    both, w = fh.ParallelDevice([W0, W1]), fh.asarray([1.0])
    x = both.pack([np.array([1.0]), np.array([10.0])])
    source = fh.function(lambda w, x: fh.grad(lambda w: fh.sum(w * w * x))(w)).trace(w, w)
    source.save(tmp_path / "f")
    part = source.extract(["w", "x"], [source.graph.outputs[0].name])
    for f in (source, graphs.load(tmp_path / "f"), part):
        with pytest.raises(UnsupportedError, match="sum over the components"):
            f(w, x)
        assert [y.tolist() for y in both.unpack(f(both.pack([w, w]), x)[0])] == [[2], [20]]


def test_any_damage_to_a_file_is_refused(tmp_path):
    path, data = tmp_path / "f.function", SAMPLE.with_name("version_2.function").read_bytes()
    flipped = [data[:i] + bytes([data[i] ^ 3]) + data[i + 1 :] for i in range(len(data))]
    for damaged in (*flipped, *(data[:end] for end in range(len(data))), data + b"\x38\x01"):
        path.write_bytes(damaged)
        with pytest.raises(fh.errors.FarhandError, match=r"f\.function"):
            graphs.load(path)


def test_a_save_that_fails_leaves_the_old_file_and_one_that_works_keeps_its_mode(tmp_path):
    path, weights = tmp_path / "f.function", fh.ones(100_000)
    affine().save(path)
    path.chmod(0o600)
    large, limits = fh.function(lambda: weights).trace(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            large.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (graphs.load(path).name, list(tmp_path.iterdir())) == ("affine", [path])
    large.save(path)
    assert (graphs.load(path).name, path.stat().st_mode & 0o777) == ("lambda", 0o600)


def test_a_function_with_many_small_weights_runs_once_it_is_loaded(tmp_path):
    weights = [fh.full(8192, float(i)) for i in range(260)]
    fh.function(lambda x: sum(weights, x)).trace(fh.zeros(8192)).save(tmp_path / "f")
    assert float(graphs.load(tmp_path / "f")(fh.zeros(8192))[0][0]) == sum(range(260))
