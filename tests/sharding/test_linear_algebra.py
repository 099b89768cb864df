"""Products, factorisations, transforms and windows on random layouts, against one device."""

import zlib

import numpy as np
import pytest

import farhand as fh
from farhand._tensor.tensor import apply
from farhand_core.ops import sliding
from tests.marks import in_rounds
from tests.sharding.support import any_mesh, anyhow, check, traffic

pytestmark = pytest.mark.filterwarnings("error")

CLOSE = {"rtol": 1e-7, "atol": 1e-9}
la = fh.linalg


@pytest.fixture
def no_gather(monkeypatch):
    """Warns of gathering anything but a vector or a triangle."""
    monkeypatch.setattr("farhand._sharding.device.GATHER_BYTES", 1000)


def draw(rng, *shape, may_be_complex=True):
    x = rng.standard_normal(shape)
    return x + 1j * rng.standard_normal(shape) if may_be_complex and rng.random() < 0.3 else x


def sizes(rng, count, low=11, high=18):
    return rng.integers(low, high, count).tolist()


def matmul(rng):
    n, k, m = sizes(rng, 3)
    return lambda a, b: a @ b, draw(rng, *[2] * rng.integers(2), n, k), draw(rng, k, m)


def tensordot(rng):
    n, k, m = sizes(rng, 3, 4, 8)
    return lambda a, b: fh.tensordot(a, b, ([0, 2], [1, 0])), draw(rng, k, n, 5), draw(rng, 5, k, m)


def einsum(rng):
    equation = str(rng.choice(["ij,jk,kl->il", "ii,ij->j", "ij,kj->ik", "ij,ji,ii", "ij,ij,ij->j"]))
    length = dict(zip("ijkl", sizes(rng, 4), strict=True))
    terms = equation.split("->")[0].split(",")
    return lambda *x: fh.einsum(equation, *x), *[draw(rng, *map(length.get, t)) for t in terms]


def skinny(rng):
    x = draw(rng, *sizes(rng, 1, 40, 60), *sizes(rng, 1, 1, 5))
    return x.T if rng.random() < 0.4 else x


def qr(rng):
    return lambda x: tuple(la.qr(x)), skinny(rng)


def svd(rng):
    def call(x):
        u, s, vh = la.svd(x, full_matrices=False)
        return abs(u), s, (u * s) @ vh, la.svdvals(x), la.matrix_norm(x, ord="nuc")

    return call, skinny(rng)


def least_squares(rng):
    x = skinny(rng)
    return lambda x, y: (la.lstsq(x, y)[0], la.pinv(x)), x, draw(rng, len(x))


def square(rng):
    return draw(rng, *sizes(rng, 1, 12, 14) * 2)


def cholesky(rng):
    x, upper = square(rng), bool(rng.integers(2))
    definite = x @ x.conj().T + np.eye(len(x))
    return lambda a: la.cholesky(a, upper=upper), (np.triu if upper else np.tril)(definite)


def solve(rng):
    a = square(rng)
    a = [a, np.tril(a) + 4 * np.eye(len(a)), np.triu(a) + 4 * np.eye(len(a))][rng.integers(3)]
    return la.solve, a, draw(rng, len(a), *sizes(rng, rng.integers(2), 1, 14))


def inverse(rng):
    return lambda a: (la.inv(a), *la.slogdet(a), la.det(a) / 1e6), square(rng)


def norms(rng):
    def call(a):
        return la.trace(a), *[la.matrix_norm(a, ord=ord) for ord in ("fro", 1, -np.inf)]

    return call, square(rng)


def transform(rng, name, shape, **where):
    x = draw(rng, *shape, may_be_complex=not name.startswith(("r", "ih")))
    norm = str(rng.choice(["backward", "ortho", "forward"]))
    return lambda x: fh.fft.fftshift(getattr(fh.fft, name)(x, norm=norm, **where)), x


def fftn(rng):
    shape = sizes(rng, rng.integers(2, 4), 5, 9)
    axes = rng.permutation(len(shape))[: rng.integers(2, 4)].tolist()
    s = sizes(rng, len(axes), 5, 9) if rng.random() < 0.3 else None
    return transform(rng, rng.choice(["fftn", "ifftn", "rfftn", "irfftn"]), shape, s=s, axes=axes)


def long_fft(rng):
    name = rng.choice(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
    shape = [(67,), (72,), (2, 35), (36, 2)][rng.integers(4)]
    return transform(rng, name, shape, n=rng.choice([None, 37, 64]), axis=int(np.argmax(shape)))


def images(rng):
    return draw(rng, rng.integers(1, 3), *sizes(rng, 2, 9, 14), 2, may_be_complex=False)


def convolution(rng):
    window = {"stride": sizes(rng, 2, 1, 4), "dilation": sizes(rng, 2, 1, 3)}
    window["padding"] = [sizes(rng, 2, 0, 4), sizes(rng, 2, 0, 4)]
    filters = rng.standard_normal((*sizes(rng, 2, 1, 4), 2, 3))
    return lambda x, w: fh.nn.conv2d(x, w, **window), images(rng), filters


def pooling(rng):
    size, stride, padding = sizes(rng, 2, 2, 4), sizes(rng, 2, 1, 4), int(rng.integers(2))
    return lambda x: fh.nn.max_pool2d(x, size, stride=stride, padding=padding), images(rng).round()


def windows(rng):
    window = {"axis": int(rng.integers(2)), "size": int(rng.integers(1, 4)), "step": 2}
    return lambda x: apply(sliding.WINDOWS, x, **window), square(rng)


def correlation(rng):
    x, taps = draw(rng, *[2] * rng.integers(2), 130), draw(rng, rng.choice([1, 4, 7, 126]))
    return lambda x, taps: apply(sliding.CORRELATE, x, taps), x, taps


CASES = [
    *(matmul, tensordot, einsum, qr, svd, least_squares, cholesky, solve, inverse, norms),
    *(fftn, long_fft, convolution, pooling, windows, correlation),
]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def compare(session, case, seed, wrap):
    print("seed", seed)
    rng = np.random.default_rng([seed, zlib.crc32(case.__name__.encode())])
    call, *arrays = case(rng)
    expected = as_tuple(wrap(call)(*map(fh.asarray, arrays)))
    with any_mesh(session, rng) as mesh:
        mesh._crew.tile_bytes = max(mesh._crew.tile_bytes, 600)
        found = as_tuple(wrap(call)(*[anyhow(mesh, x, rng) for x in arrays]))
    for got, wanted in zip(found, expected, strict=True):
        check(got, wanted.numpy(), **CLOSE)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@in_rounds(3, 12)
def test_a_call_gives_what_one_device_does(session, no_gather, case, rounds):
    for seed in range(rounds):
        compare(session, case, seed, lambda call: call)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_so_do_its_derivatives(session, no_gather, case):
    def both_modes(call):
        def loss(*operands):
            return sum(fh.sum(abs(x + 1) ** 2) for x in as_tuple(call(*operands)))

        return lambda *x: (
            *fh.grad(loss, argnums=tuple(range(len(x))))(*x),
            fh.jvp(loss, x, x)[1],
        )

    compare(session, case, 100, both_modes)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32, np.bool])
def test_other_dtypes(mesh, dtype):
    x = (np.random.default_rng(0).random((30, 6)) < 0.5).astype(dtype)
    definite = np.eye(6, dtype=dtype)

    def call(x, a):
        factors = *la.qr(x), la.svdvals(x), la.pinv(x), la.cholesky(a), la.inv(a), la.solve(a, x.T)
        return x @ x.T, *factors, la.det(a), fh.fft.rfft2(x), fh.fft.fft(x[:, 0])

    found = call(fh.asarray(x, device=mesh), fh.asarray(definite, device=mesh))
    for got, wanted in zip(found, call(fh.asarray(x), fh.asarray(definite)), strict=True):
        check(got, wanted.numpy(), atol=4e-3)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: la.cholesky(a),
        lambda a: la.solve(a, a[0]),
        lambda a: la.solve(a[::-1], a),
        lambda a: la.svd(1 / a[:, :2], full_matrices=False),
        lambda a: la.svdvals(1 / a[:2]),
    ],
)
def test_a_bad_matrix_fails_as_on_one_device(session, mesh, call):
    a = np.diag([1.0] * 7 + [0, 1])
    messages = []
    for device in (mesh, session.devices()[0]):
        with pytest.raises(la.LinAlgError) as caught:
            call(fh.asarray(a, device=device))
        messages.append(str(caught.value).splitlines()[0])
    assert messages[0] == messages[1]
    assert float(la.det(fh.asarray(a, device=mesh))) == 0


@pytest.fixture
def four(session):
    with fh.Mesh(session.devices()) as mesh:
        yield mesh


def test_a_square_product_sends_each_panel_to_each_worker_once(session, four):
    a = np.random.default_rng(0).random((400, 400))
    x = fh.asarray(a)
    for y, b in [(x, a), (x.T, a.T)]:
        with traffic(session) as sent:
            product = x @ y
        assert sent.bytes.tolist() == [a.nbytes * 3 // 4] * 4
        assert len(product.handle.layout.tiles) == 4
        check(product, a @ b, rtol=1e-12)


def test_a_tall_factorisation_sends_triangles(session, four):
    a = np.random.default_rng(0).random((20_000, 8))
    x = fh.asarray(a)
    with traffic(session) as sent:
        q, r = la.qr(x)
    assert 0 < sent.bytes.max() <= 4 * r.numpy().nbytes
    for got, expected in zip((q, r), np.linalg.qr(a), strict=True):
        check(got, expected, **CLOSE)


def test_a_convolution_and_its_gradients_send_edge_rows(session, four):
    x, w = fh.ones((1, 400, 200, 2)), fh.ones((3, 3, 2, 2))

    def loss(x, w):
        return fh.sum(fh.nn.max_pool2d(fh.nn.conv2d(x, w, padding="same"), 2) ** 2)

    with traffic(session) as sent:
        gradients = fh.grad(loss, argnums=(0, 1))(x, w)
    assert 0 < sent.bytes.max() <= 12 * 200 * 2 * 8
    assert four.layout(gradients[0]) == four.layout(x)
