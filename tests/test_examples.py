"""The k-means, heat and transformer examples, each against NumPy code that shares none of it."""

import re

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.signal import convolve2d

import farhand as fh
from examples import climate_modes, heat, kmeans, solver, transformer
from tests.support import PS, W0, W1


def test_kmeans_takes_lloyds_steps(session):
    points = np.random.default_rng(0).normal(size=(301, 3))
    start = np.vstack([points[:3], [99, 99, 99]])  # the last centre never gets a point

    expected, previous, expected_rounds = start.copy(), None, 0
    while not np.array_equal(expected, previous):
        previous = expected.copy()
        nearest = np.linalg.norm(points[:, None] - previous, axis=2).argmin(axis=1)
        for centre in set(nearest):
            expected[centre] = points[nearest == centre].mean(axis=0)
        expected_rounds += 1

    with fh.Mesh([W0, W1], min_shard_bytes=1000):
        centres, rounds = kmeans.kmeans(fh.asarray(points), fh.asarray(start))
    assert_allclose(centres.numpy(), expected)
    assert rounds == expected_rounds > 2


@pytest.mark.parametrize("devices", [[W0], [W0, W1], [W0, W1, PS]], ids=len)
def test_heat_crosses_the_cuts_between_strips(session, devices):
    plate = np.random.default_rng(0).uniform(size=(13, 7))
    expected = plate.copy()
    laplacian = [[0, 1, 0], [1, -4, 1], [0, 1, 0]]
    for _ in range(10):
        expected[1:-1, 1:-1] += heat.RATE * convolve2d(expected, laplacian, mode="valid")
    mesh = fh.Mesh(devices, min_shard_bytes=0)
    assert_allclose(heat.simulate(fh.asarray(plate, device=mesh), steps=10).numpy(), expected)


def numpy_loss(matrices, tokens):
    """The loss of a transformer of one block, a head at a time. It takes complex weights too."""

    def normalised(x):
        x = x - x.mean(axis=-1, keepdims=True)
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)

    digits, positions, qkv, mix, up, down, out = matrices
    x = digits[tokens] + positions
    heads = []
    columns = np.split(normalised(x) @ qkv, 3 * transformer.HEADS, axis=-1)
    for head in range(transformer.HEADS):
        queries, keys, values = columns[head :: transformer.HEADS]
        odds = np.tril(np.exp(queries @ keys.mT / np.sqrt(keys.shape[-1])))
        heads.append(odds @ values / odds.sum(axis=-1, keepdims=True))
    x = x + np.concatenate(heads, axis=-1) @ mix
    h = normalised(x) @ up
    x = x + h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) @ down
    odds = np.exp(normalised(x) @ out)[:, transformer.LENGTH - 1 : -1]
    right = np.take_along_axis(odds, tokens[:, transformer.LENGTH :, None], axis=-1)
    return np.mean(np.log(odds.sum(axis=-1, keepdims=True) / right))


def numpy_gradient(matrices, tokens):
    """Differentiates by a tiny imaginary step in each weight, which is exact to rounding."""
    moved = [matrix.astype(complex) for matrix in matrices]
    gradients = [np.zeros(matrix.shape) for matrix in matrices]
    for matrix, gradient in zip(moved, gradients, strict=True):
        for index in np.ndindex(matrix.shape):
            matrix[index] += 1e-20j
            gradient[index] = numpy_loss(moved, tokens).imag / 1e-20
            matrix[index] -= 1e-20j
    return gradients


def numpy_losses(matrices, batches):
    """Trains `matrices` with Adam, and yields the loss before each step."""
    means, squares = ([np.zeros(matrix.shape) for matrix in matrices] for _ in range(2))
    for step, tokens in enumerate(batches, start=1):
        yield numpy_loss(matrices, tokens)
        gradients = numpy_gradient(matrices, tokens)
        for matrix, gradient, mean, square in zip(matrices, gradients, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            scale = np.sqrt(square / (1 - 0.999**step)) + 1e-8
            matrix -= transformer.LEARNING_RATE * mean / (1 - 0.9**step) / scale


def test_the_transformer_trains_on_two_workers_as_on_whole_batches(session):
    size = (2, 2, 2 * transformer.LENGTH)
    batches = np.random.default_rng(0).integers(transformer.DIGITS, size=size)
    parallel = fh.ParallelDevice([W0, W1])
    fh.random.seed(0)
    with parallel:
        weights = transformer.new_weights(width=8, layers=1)
    (block,) = weights["blocks"]
    variables = [weights["digits"], weights["positions"], *block.values(), weights["out"]]
    matrices = [parallel.unpack(variable)[0].numpy().astype(float) for variable in variables]

    losses = transformer.train(parallel, weights, batches)

    assert_allclose(losses, list(numpy_losses(matrices, batches)), rtol=1e-5)
    for variable, expected in zip(variables, matrices, strict=True):
        assert_allclose(fh.fetch(parallel.unpack(variable)), [expected, expected], atol=1e-4)


def figure(label, output):
    return float(re.search(rf"{label}: ([^\s%]+)", output)[1])


@pytest.mark.slow
def test_kmeans_finds_the_true_centres(capsys):
    kmeans.main()
    centres = np.loadtxt(capsys.readouterr().out.splitlines()[1:])
    assert_allclose(centres, kmeans.TRUE_CENTRES, atol=0.05)


@pytest.mark.slow
def test_the_plate_ends_as_numpys_does(capsys):
    heat.main()
    output = capsys.readouterr().out
    assert figure("crossed the cut", output) > 20
    assert figure("whole plate", output) == 0


@pytest.mark.slow
def test_the_transformer_learns_to_sort(capsys):
    transformer.main()
    assert figure("sorted correctly", capsys.readouterr().out) > 0.9


@pytest.mark.slow
def test_the_solver_outlives_a_kill(capsys):
    solver.main()
    output = capsys.readouterr().out
    assert figure("largest residual", output) < 1e-5
    assert "without the kill: True" in output and "has been restarted" in output


@pytest.mark.slow
def test_the_leading_modes_are_the_planted_ones(tmp_path, capsys):
    climate_modes.main(tmp_path / "modes.png", latitudes=36)
    assert (tmp_path / "modes.png").read_bytes().startswith(b"\x89PNG")

    climate_modes.write_dataset(tmp_path / "sst.zarr", 36)
    sst = xr.load_dataarray(tmp_path / "sst.zarr", engine="zarr", consolidated=False)
    maps, _, shares = climate_modes.leading_modes(climate_modes.anomalies(sst))
    assert_allclose(np.array(capsys.readouterr().out.split()[-2:], float), shares, atol=1e-3)
    for found, (_, pattern) in zip(
        maps, climate_modes.planted(sst.time, sst.lat, sst.lon), strict=True
    ):
        assert abs(xr.corr(found, pattern)) > 0.95
