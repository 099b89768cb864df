"""`remat` gives the same derivatives, and a tape holds memory in proportion to the job."""

import numpy as np
import pytest

import farhand as fh

WORKER = "/job:worker/task:0"
X = np.linspace(-1, 1, 12).reshape(3, 4)


def layer(x):
    for _ in range(8):
        x = fh.tanh(x)
    return x


@fh.custom_gradient
def exponential(x):
    y = fh.exp(x)
    return y, lambda g: g * y


@pytest.mark.parametrize("wrap", [lambda f: f, fh.function])
def test_the_gradient_has_the_forward_passs_masks_and_weights(wrap, device):
    def gradients(remat):
        w, calls, rng = fh.Variable(X.T @ X), fh.Variable(0), fh.random.Generator(0)

        def block(x, extras):
            calls.assign_add(1)
            h = fh.nn.dropout(fh.tanh(x @ w), 0.5, seed=rng)
            extras.append(fh.sum(h * h))  # reaches the loss by the back door
            return remat(exponential)(remat(fh.sin)(h)) + w[fh.asarray([0, 1, 0])]

        def step(x):
            extras = []
            with fh.GradientTape() as tape:
                tape.watch(x)
                loss = fh.sum(remat(block)(remat(block)(x, extras), extras)) + sum(extras)
            w.assign(0)
            return tape.gradient(loss, [x, w])

        return *fh.fetch(wrap(step)(fh.asarray(X))), int(calls)

    for ours, plain in zip(gradients(fh.remat), gradients(lambda f: f), strict=True):
        np.testing.assert_allclose(ours, plain)


def test_all_orders_and_modes():
    fh.check_gradients(lambda x: fh.remat(lambda y: exponential(fh.sin(y) * x))(x * 2), (X,))


def test_no_term_is_dropped_inside():
    with pytest.raises(NotImplementedError, match="being differentiated"):
        fh.grad(fh.remat(lambda x: x * float(x * x)))(1.0)


@fh.custom_gradient
def by_hand(x):
    return layer(x), lambda g: fh.vjp(layer, x)[1](g)


@pytest.mark.parametrize("block", [fh.remat(layer), by_hand])
def test_a_tape_keeps_only_the_inputs(block, session):
    y = x = fh.ones(2**15, fh.float32, device=WORKER)
    before = session.stats(WORKER).live_bytes
    with fh.GradientTape() as tape:
        tape.watch(x)
        for _ in range(4):
            y = block(y)
    assert session.stats(WORKER).live_bytes - before == 4 * x.nbytes
    plain = fh.grad(lambda x: fh.sum(layer(layer(layer(layer(x))))))(x)
    np.testing.assert_allclose(tape.gradient(y, x).numpy(), plain.numpy(), 1e-5)


@pytest.mark.parametrize("block", [fh.remat(layer), by_hand])
def test_no_pass_undoes_the_recomputation(block):
    x = fh.ones(4)
    ((_, graph),) = fh.function(fh.value_and_grad(lambda x: fh.sum(block(x)))).trace(x).parts(x)
    assert str(graph).count("= tanh(") == 16


def test_rows_written_under_a_tape_take_their_own_size(session):
    def stepped(x, count):
        y = fh.zeros((count, 4), device=x.device)
        for i in range(1, count):
            y[i] = fh.sin(y[i - 1]) + x
        return y

    x = fh.ones(4, device=WORKER)
    before = session.stats(WORKER).live_bytes
    with fh.GradientTape() as tape:
        tape.watch(x)
        y = stepped(x, 200)
    assert session.stats(WORKER).live_bytes - before < 5 * y.nbytes
    fh.check_gradients(lambda x: stepped(x, 6), (X[0],))


def test_a_write_does_not_take_every_live_view_again(session):
    y, x = fh.zeros((100, 4), device=WORKER), fh.ones(4, device=WORKER)
    before = session.stats(WORKER).ops_executed
    with fh.GradientTape() as tape:
        tape.watch(x)
        rows = list(y)
        for number, row in enumerate(rows):
            row += number * x
    assert session.stats(WORKER).ops_executed - before < 15 * len(rows)
    assert tape.gradient(rows[7], x).tolist() == [7] * 4


def test_the_gradients_of_rows_are_added_in_place(device):
    def total(y):
        return sum(fh.sum(row * row) for row in y) + fh.sum(y[1:] * y[:-1])

    y = fh.ones((50, 4))
    with fh.profile() as profile:
        fh.grad(total)(y)
    shards = len(y.device.devices) if isinstance(y.device, fh.Mesh) else 1
    assert sum(cost.calls for cost in profile.ops if cost.name == "full") <= 2 * shards
    fh.check_gradients(total, (X,))


@pytest.mark.parametrize("watches_x", [False, True])
def test_a_value_that_is_watched_inside_has_its_whole_gradient(watches_x):
    def block(x):
        hidden = x * 2
        tape.watch(hidden)
        return hidden, hidden * hidden

    x = fh.asarray(X)
    with fh.GradientTape() as tape:
        tape.watch([x] if watches_x else [])
        hidden, y = fh.remat(block)(x)
        total = y + hidden
    np.testing.assert_allclose(tape.gradient(total, hidden), 4 * X + 1)


def test_a_result_is_a_source_unless_the_path_from_it_is_hidden():
    def block(x):
        hidden = x * 2
        return hidden, hidden * hidden

    x = fh.asarray(X)
    with fh.GradientTape(persistent=True) as tape:
        tape.watch(x)
        hidden, y = fh.remat(block)(x)
        total, outer = 3 * y + hidden, 5 * hidden
    np.testing.assert_allclose(tape.gradient(total, y), np.full_like(X, 3))
    np.testing.assert_allclose(tape.gradient(outer, hidden), np.full_like(X, 5))
    with pytest.raises(fh.errors.UnsupportedError, match="both made and used inside remat"):
        tape.gradient(total, hidden)


def test_a_tape_from_outside_can_be_asked_inside():
    x = fh.asarray(X)
    with fh.GradientTape(persistent=True) as tape:
        tape.watch(x)
        slope = fh.remat(lambda x: tape.gradient(x * x * x, x))(x)
    np.testing.assert_allclose(slope, 3 * X**2)
    np.testing.assert_allclose(tape.gradient(slope, x), 6 * X)
