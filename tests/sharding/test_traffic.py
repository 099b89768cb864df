"""What moves between workers, and what the client keeps for a loop."""

import numpy as np
import pytest

import farhand as fh
from tests.sharding.support import check, traffic
from tests.support import wait_until

pytestmark = pytest.mark.filterwarnings("error")

U = np.random.default_rng(0).random((480, 400))
ROW = U[0].nbytes


@pytest.fixture
def four(session):
    with fh.Mesh(session.devices()) as mesh:
        yield mesh


def stencil(xp, u):
    inner = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    rows = xp.concatenate([u[1:-1, :1], inner, u[1:-1, -1:]], axis=1)
    return xp.concatenate([u[:1], rows, u[-1:]], axis=0)


def stencil_in_place(xp, u):
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def periodic(xp, u):
    return (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1)) / 3


def write(xp, x):
    x.reshape(-1)[5] = 1
    x[:, 3] = 2
    x[100:300] *= 2
    return x


def peeled(xp, x):
    rest = x
    for _ in range(9):
        rest = rest[1:, ::-1].T[None][0]
        rest[0] += 1
    return rest


@pytest.mark.parametrize(
    "work",
    [
        lambda xp, x: x[37:401:3, ::-1] * 2,
        lambda xp, x: x[::-1],
        lambda xp, x: x.T.copy(),
        lambda xp, x: x.reshape(-1, 20, 20).reshape(-1),
        lambda xp, x: xp.sort(x, axis=1) - x.mean(axis=1, keepdims=True),
        lambda xp, x: x @ xp.ones((400, 3)),
        lambda xp, x: xp.concat([x, x[:, :5]], axis=1),
        lambda xp, x: xp.concat([x, x]),
        lambda xp, x: xp.pad(x, 2, mode="edge"),
        lambda xp, x: xp.repeat(x, 2, axis=0),
        write,
        peeled,
    ],
)
def test_nothing_moves_for_a_slice_or_along_an_unsplit_axis(session, four, work):
    x = fh.asarray(U)
    with traffic(session) as sent:
        y = work(fh, x)
        y.handle.wait()
    assert not sent.bytes.any() and not sent.to_client
    check(y, work(np, U.copy()), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("step", [stencil, stencil_in_place, periodic])
def test_a_stencil_moves_edge_rows_and_settles_on_its_plans(session, four, step):
    u, expected = fh.asarray(U), U.copy()
    for _ in range(6):
        u, expected = step(fh, u), step(np, expected)
    plans = len(list(four._programs))
    with traffic(session) as sent:
        for _ in range(10):
            u, expected = step(fh, u), step(np, expected)
    assert 0 < sent.bytes.max() <= 10 * 6 * ROW
    assert len(list(four._programs)) == plans
    check(u, expected)


def test_sliding_windows_move_edge_rows(session, four):
    x = fh.asarray(U)
    with traffic(session) as sent:
        means = fh.apply_op("windows", x, axis=0, size=3, step=1).mean(axis=-1)
        fh.apply_op("after", 0, x)
    assert 0 < sent.bytes.max() <= 2 * ROW + 8
    check(means, (U[:-2] + U[1:-1] + U[2:]) / 3, rtol=1e-12)


def test_repeated_differences_keep_few_tiles(four):
    x, expected = fh.asarray(U), U
    for _ in range(40):
        x, expected = (x[1:] + x[:-1]) / 2, (expected[1:] + expected[:-1]) / 2
    assert len(x.handle.layout.tiles) <= 16
    check(x, expected)


def test_a_tall_product_moves_parts_of_the_size_of_its_result(session, four):
    tall = U.reshape(-1, 8)
    x = fh.asarray(tall)
    with traffic(session) as sent:
        product = x.T @ x
    assert sent.bytes.tolist() == [2 * product.numpy().nbytes] * 4
    check(product, tall.T @ tall, rtol=1e-12)


def test_a_transpose_moves_what_changes_owner(session, four):
    x = four.shard(U[:400], "all")
    with traffic(session) as sent:
        y = x + x.T
    assert sent.bytes.sum() == U[:400].nbytes * 3 // 4
    check(y, U[:400] + U[:400].T)


def test_a_reshape_moves_only_the_ends_of_shards(session, four):
    x = four.shard(U[:479], "all")
    with traffic(session) as sent:
        y = x.reshape(400, 479).copy()
    assert 0 < sent.bytes.max() <= 2 * ROW
    check(y, U[:479].reshape(400, 479))


def test_a_small_write_through_a_reshape_leaves_columns_where_they_are(session, four):
    x, expected = four.shard(U, None, "all"), U.copy()
    with traffic(session) as sent:
        for each in (x, expected):
            each.reshape(-1)[5] = 1
            each.reshape(-1)[850:1150:2] = 2
            each.reshape(-1)[7::400] = 3
    assert not sent.bytes.any()
    check(x, expected)


def test_a_tensor_that_grows_at_one_end_is_shared_out_again(four):
    x = fh.asarray(U)
    for _ in range(12):
        x = fh.concat([x, fh.ones((100, 400))])
    assert max(map(len, four.shards(x))) <= 1.5 * len(x) / 4
    check(x, np.concat([U, np.ones((1200, 400))]))


def test_a_loop_over_numbers_or_unsplit_positions_has_one_plan(four):
    x = fh.asarray(U)
    totals = [x[:, column] * float(column) for column in range(20)]
    assert len(list(four._programs)) == 2
    check(totals[7], U[:, 7] * 7)


def test_a_sum_across_shards_fuses_with_the_ops_before_it(rig, gate):
    rig.start(2)
    session = rig.connect()
    with fh.Mesh(session.devices()) as mesh:
        x = fh.ones(4_000_000)
    session.sync()
    held = []
    for _ in range(2):  # with two batches unanswered, all that follows makes one
        held += [gate(fh.ones(1, device=device)) for device in mesh.devices]
        wait_until(lambda: not any(device._code for device in mesh.devices))
    total = fh.sum(x * x + 1)
    answer = mesh._download([total.handle])
    gate.open()
    assert answer()[0] == 8_000_000
    assert session.stats(mesh.devices[0]).peak_bytes < 1.5 * 16_000_000
    squares = x * x
    assert fh.sum(squares) == fh.sum(squares[::-1]) == 4_000_000


@pytest.mark.slow
def test_a_tensor_beyond_the_clusters_memory_is_cut_to_spill(rig, tmp_path):
    rig.start(2, memory_limit=24 << 20, spill_dir=str(tmp_path), spill_limit=1 << 30)
    with fh.Mesh(rig.connect().devices()):
        x = fh.random.default_rng(0).standard_normal((200_000, 64))
        centred = x - x.mean(axis=0)
        covariance = (centred.T @ centred / len(x)).numpy()
    np.testing.assert_allclose(covariance, np.eye(64), atol=0.02)


@pytest.mark.slow
def test_twice_a_workers_memory_is_standardised_and_transposed_with_no_disk(rig):
    rig.start(8, memory_limit=32 << 20, spill_limit=0)
    with fh.Mesh(rig.connect().devices()) as mesh:
        x = fh.random.default_rng(0).standard_normal((4096, 2048))
        x = (x - x.mean(axis=0)) / fh.sqrt(fh.mean(x * x, axis=0))
        turned = mesh.shard(x.T, "all")
        assert mesh.layout(turned) == ("all", None)
        assert fh.all(x == turned.T)
