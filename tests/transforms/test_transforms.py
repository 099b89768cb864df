"""The transforms, with each other and with tracing, on one device and on a mesh."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

import farhand as fh

RNG = np.random.default_rng(0)
W, XS = RNG.normal(size=(4, 4)) / 2, RNG.normal(size=(3, 6, 4))
STARTS = np.array([2, 0, 3])

eager_and_traced = pytest.mark.parametrize(
    "wrap", [lambda f: f, fh.function], ids=["eager", "traced"]
)


def close(ours, wanted):
    fh.tree_map(
        lambda x, y: np.testing.assert_allclose(x, y, 1e-9, 1e-12), *fh.fetch((ours, wanted))
    )


@fh.custom_gradient
def doubled_slope(x, w):
    return x @ w, lambda g: (2 * g @ w.T, 2 * x.T @ g)


def recurrent(w, xs, i):
    def cell(h, x):
        h = fh.tanh(h @ w + x)
        return h, {"h": h, "nothing": None}

    last, ys = fh.scan(cell, fh.zeros(4), xs)
    return fh.sum(ys["h"] ** 2) + fh.sum(last)


def uneven_loop(w, xs, i):
    def body(t, h):
        return t + 1, fh.sin(h @ w) + xs[t + 3]

    return fh.sum(fh.while_loop(lambda t, h: t < i, body, (0, xs[0]))[1])


def branches(w, xs, i):
    y = fh.cond(i > 1, lambda: xs @ w, lambda: fh.cos(xs))
    return fh.sum(fh.cond(w[0, 0] > 0, lambda: y * y, lambda: y))


def windows(w, xs, i):
    y = xs.copy()
    y[i : i + 2] = xs[2 * i - i + 1 : i + 3] @ w
    y[i, 1] += 1
    y[y < -1] = 0
    return fh.sum(y**2) + fh.sum(w[i, :2] * xs[fh.stack([i, i + 1]), i])


def layers(w, xs, i):
    block = fh.remat(lambda x: fh.tanh(doubled_slope(x, w)))
    return fh.nn.softmax(block(block(xs)) + fh.nn.embedding(w, i))[0, 0]


MODELS = [recurrent, uneven_loop, branches, windows, layers]


def by_a_loop(model):
    both = fh.value_and_grad(model, (0, 1))
    each = [both(W, xs, fh.asarray(i)) for xs, i in zip(XS, STARTS, strict=True)]
    return fh.tree_map(lambda *column: fh.stack(column), *each)


def check_both_orders(model, wrap, place=fh.asarray):
    values, (for_w, for_xs) = by_a_loop(model)
    given, axes = tuple(map(place, (W, XS, STARTS))), (None, 0, 0)
    close(wrap(fh.vmap(fh.value_and_grad(model, (0, 1)), axes))(*given), (values, (for_w, for_xs)))
    total = fh.grad(lambda *given: fh.sum(fh.vmap(model, axes)(*given)), (0, 1))
    close(wrap(total)(*given), (for_w.sum(axis=0), for_xs))


@eager_and_traced
@pytest.mark.parametrize("model", MODELS)
def test_vmap_inside_and_around_a_gradient(model, wrap, device):
    check_both_orders(model, wrap)


@eager_and_traced
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.sampled
def test_on_a_mesh(model, wrap, session):
    mesh = fh.Mesh("/job:worker", min_shard_bytes=0)
    check_both_orders(model, wrap, lambda x: fh.asarray(x, device=mesh))


@eager_and_traced
@pytest.mark.parametrize("model", MODELS)
def test_vmap_twice_and_forward_mode(model, wrap):
    inner = fh.vmap(fh.function(model), (None, 0, 0))
    found = wrap(fh.vmap(inner, (0, None, None), 1))(np.stack([W, -W]), XS, STARTS)
    values, (for_w, _) = by_a_loop(model)
    close(found[:, 0], values)
    _, slopes = wrap(lambda w: fh.jvp(lambda w: inner(w, XS, STARTS), (w,), (W,)))(W)
    close(slopes, fh.sum(for_w * W, axis=(1, 2)))


@eager_and_traced
def test_jacobian_and_hessian(wrap, device):
    x = XS[0, 0]
    close(wrap(fh.jacobian(lambda x: fh.sin(x @ W)))(x), (W * np.cos(x @ W)).T)
    close(wrap(fh.hessian(fh.remat(lambda x: x @ W @ x)))(x), W + W.T)
    found = wrap(fh.jacobian(lambda a, b: {"p": a * b, "s": fh.sum(a)}, (0, 1)))(x, np.float64(2))
    close(found, {"p": (2 * np.eye(4), x), "s": (np.ones(4), 0)})
    close(wrap(fh.vmap(fh.hessian(lambda x: fh.sum(x**3))))(W), 6 * W[:, None] * np.eye(4))


def test_the_hessian_of_a_traced_scan():
    hessian = fh.hessian(lambda w: recurrent(w, XS[0], 0))
    close(fh.hessian(fh.function(lambda w: recurrent(w, XS[0], 0)))(W), hessian(W))
    close(fh.function(hessian)(W), hessian(W))


@eager_and_traced
def test_each_example_has_its_own_draws(wrap):
    def masks(x):
        looped = fh.scan(lambda c, x: (c, fh.nn.dropout(x)), 0, x[None])[1][0]
        return fh.nn.dropout(x), fh.random.normal(64), fh.random.permutation(64), looped

    for drawn in wrap(fh.vmap(masks))(fh.ones((3, 64))):
        assert len(np.unique(drawn.numpy(), axis=0)) == 3
    same = wrap(fh.vmap(lambda x: fh.nn.dropout(x, seed=1)))(fh.ones((3, 64)))
    assert len(np.unique(same.numpy(), axis=0)) == 1


def test_the_rows_of_a_jacobian_share_their_masks():
    f, x = fh.remat(lambda x: fh.nn.dropout(x)), fh.ones(32)
    fh.random.seed(0)
    y = f(x)
    fh.random.seed(0)
    close(fh.jacobian(f)(x), np.diag(y.numpy()))


def test_axes_and_nests():
    f = fh.vmap(
        lambda d, c, *, k: (d["a"] + d["b"] * k, c), ({"a": -1, "b": None}, None), (1, None)
    )
    y, c = f({"a": W, "b": W[0]}, "text", k=2)
    close(y, W + 2 * W[0][:, None])
    assert c == "text"
    assert fh.vmap(fh.sort)(fh.ones((0, 3))).shape == (0, 3)


def test_mistakes_are_named(device):
    x, kept, v = fh.eye(3), [], fh.Variable(0.0)
    for error, text, attempt in [
        (ValueError, "one size", lambda: fh.vmap(fh.add)(x, x[:2])),
        (ValueError, "maps none", lambda: fh.vmap(fh.sin, None)(x)),
        (ValueError, "axis 2", lambda: fh.vmap(fh.sin, 2)(x)),
        (ValueError, "not shared", lambda: fh.vmap(fh.sin, 0, None)(x)),
        (TypeError, "for each example", lambda: fh.vmap(lambda x: bool(x[0]))(x)),
        (NotImplementedError, "store", lambda: fh.vmap(lambda x: v.assign(x[0]))(x)),
        (RuntimeError, "has ended", lambda: (fh.vmap(kept.append)(x), kept[0] + x)),
        (
            NotImplementedError,
            "different ways",
            lambda: fh.vmap(lambda x: fh.cond(x[0] > 0, lambda: v.assign(1), lambda: v))(x),
        ),
        (ValueError, "shapes and dtypes", lambda: fh.scan(lambda c, x: (c + x, x), 0.0, x)),
        (ValueError, "as many rows", lambda: fh.scan(lambda c, x: (c, x), 0, (x, x[:2]))),
        (TypeError, "a pair", lambda: fh.scan(lambda c, x: c, 0, x)),
    ]:
        with pytest.raises(error, match=text):
            attempt()


def test_a_scan_of_nothing():
    last, ys = fh.scan(lambda c, x: (c + 1, x * 2), 5, fh.ones((0, 3)))
    assert int(last) == 5 and ys.shape == (0, 3)


def test_a_traced_slice_is_numpys_or_an_error(device):
    f, x = fh.function(lambda x, i: x[i : i + 3]), np.arange(6)
    for i in range(-8, 8):
        if len(x[i : i + 3]) == 3:
            close(f(x, np.int64(i)), x[i : i + 3])
        else:
            with pytest.raises(ValueError, match="doesn't fit"):
                f(x, np.int64(i)).numpy()
    assert f.trace_count == 1
    with pytest.raises(TypeError, match="plain to see"):
        fh.function(lambda x, i: x[i : 2 * i])(x, np.int64(1))


def test_a_traced_loop_has_a_third_derivative(device):
    def fourth_power(x):
        return fh.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * x), (0, x))[1]

    assert float(fh.function(fh.grad(fh.grad(fh.grad(fourth_power))))(fh.asarray(0.5))) == 12


def test_the_gradient_of_a_loop_keeps_no_copies_of_its_outputs():
    def loss(w, xs):
        def body(t, h, out):
            h, out = fh.tanh(h @ w + xs[t]), out.copy()
            out[t] = h
            return t + 1, h, out

        return fh.sum(fh.while_loop(lambda t, *_: t < len(xs), body, (0, xs[0], 0 * xs))[2])

    f, xs = fh.function(fh.grad(loss, (0, 1))), fh.ones((100, 64, 4))
    f(W, xs)
    tracemalloc.start()
    f(W, xs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * xs.nbytes
    close(f(W, XS), fh.grad(loss, (0, 1))(W, XS))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(4,), (4, 4), (2, 4, 4)])
@pytest.mark.parametrize("wrap", [fh.asarray, fh.Variable])
def test_a_matrix_that_a_long_loop_reuses_gets_all_its_terms(wrap, shape, dtype):
    rng = np.random.default_rng(0)
    w, xs, v = (rng.normal(size=(*x, 2)) @ [0.2, 0.2j] for x in [(4, 4), (80, *shape), (4, 4)])
    w, xs, v = (x if dtype is np.complex128 else x.real for x in (w, xs, v))

    def loss(w):
        h, out = fh.asarray(xs[0]), []
        for t, x in enumerate(xs):
            h = fh.tanh((h @ w if t % 3 else w @ h) + x)
            out.append(h[: 1 + t % 2])
        return fh.sum(fh.real(fh.concat(out) ** 2)) + fh.sum(fh.real(fh.stack(out[::2], -1) ** 3))

    wanted = fh.jvp(loss, (w,), (v,))[1]
    close(np.vdot(fh.grad(loss)(wrap(w)).numpy(), v).real, wanted)


def test_a_scan_saves_its_results_and_is_sure_of_its_gradients():
    def gradients(w, h, xs):
        with fh.GradientTape() as tape:
            tape.watch([w, h])
            ys = fh.scan(lambda h, x: (fh.tanh(h @ w + x),) * 2, h, xs)[1]
        return tape.gradient(ys, [w, h])

    traced, arguments = fh.function(gradients), [fh.asarray(x) for x in (W, XS[0], XS)]
    close(traced(*arguments), gradients(*arguments))
    ((_, graph),) = traced.trace(*arguments).parts(*arguments)
    back = [node for node in graph.nodes if node.op == "while_loop"][-1].bodies[1]
    assert not {"tanh", "bitwise_or", "assign"} & {node.op for node in back.nodes}


@pytest.mark.parametrize("argnums", [0, (0, 1)])
@pytest.mark.parametrize(("start", "step"), [(0, 1), (-2, 1), (1, 0)])
def test_a_row_that_a_loop_writes_again_gives_no_gradient(start, step, argnums):
    def loss(x, out):
        def body(n, row, out):
            out[row] = x * (n + 1)
            return n + 1, row + step, out

        return fh.sum(fh.while_loop(lambda n, *_: n < 3 - start, body, (0, start, out))[2] ** 2)

    slope, arguments = fh.grad(loss, argnums), (fh.ones(2), fh.ones((4, 2)))
    close(fh.function(slope)(*arguments), slope(*arguments))


@dataclasses.dataclass(frozen=True)
class Layer:
    w: object
    more: object = None
    name: str = dataclasses.field(default="first", metadata={"static": True})


def test_dataclasses_are_nests():
    model = Layer(W, [Layer(W[0], name="second")])
    summed = fh.tree_map(np.add, model, model)
    assert summed.more[0].name == "second" and summed.more[0].more is None
    close(fh.tree_leaves(summed), [2 * W, 2 * W[0]])
    inner = Layer(W, {"b": W[0]})
    slope = fh.vmap(fh.grad(lambda m, x: fh.sum(x @ m.w + m.more["b"])), (None, 0))(inner, W)
    close(slope.more["b"], np.ones((4, 4)))
    with pytest.raises(ValueError, match="tree_map: expected"):
        fh.tree_map(np.add, model, inner)


def test_a_field_without_a_value_is_passed_over():
    @dataclasses.dataclass
    class Result:
        y: object
        later: object = dataclasses.field(init=False)

    found = fh.fetch(fh.function(lambda x: Result(x + 1))(fh.asarray(1)))
    assert vars(found) == {"y": 2}


def test_a_dataclass_is_trained_traced_and_saved(tmp_path):
    model = Layer(fh.Variable(W), Layer(fh.Variable(W[0]), fh.Variable(2.0)))
    optimizer = fh.optim.SGD(0.5)

    @fh.function
    def step(batch):
        with fh.GradientTape() as tape:
            loss = fh.sum(model.w * batch.w) + fh.sum(model.more.w) * len(batch.name)
        gradients = tape.gradient(loss, model)
        optimizer.apply(gradients, model)
        return gradients

    checkpoint = fh.Checkpoint(tmp_path, model)
    checkpoint.save(1)
    for scale, name in (1, "a"), (2, "a"), (3, "bc"):
        found = fh.fetch(step(Layer(fh.ones((4, 4)) * scale, name=name)))
        close([found.w, found.more.w], [np.full((4, 4), scale), np.full(4, len(name))])
        assert found.more.more is None and found.name == "first"
    assert step.trace_count == 2
    close([model.w, model.more.w], [W - 3, W[0] - 2])
    checkpoint.restore()
    close([model.w, model.more.w], [W, W[0]])
    with pytest.raises(TypeError, match="a list, which is not hashable"):
        step(Layer(fh.ones((4, 4)), name=[]))


def test_a_dataclass_goes_through_branches_and_loops():
    def halved(x):
        return fh.cond(x.more > 1, lambda: x, lambda: Layer(x.w / 2, x.more))

    def step(x):
        return Layer(halved(x).w, x.more + 1)

    close(fh.while_loop(lambda x: x.more < 3, step, Layer(fh.asarray(W), 0)).w, W / 4)


def test_a_traced_function_prints_at_each_call(device, capsys):
    @fh.function
    def f(x):
        def step(total, row):
            fh.debug_print("row", {"sum": total + row})
            return total + row, None

        fh.debug_print("start")
        fh.vmap(lambda x: fh.debug_print(x * 2))(x)
        return fh.scan(step, 0, x)[0]

    for _ in range(2):
        assert int(f(fh.asarray([1, 2]))) == 3
        assert capsys.readouterr().out == "start\n[2 4]\nrow {'sum': 1}\nrow {'sum': 3}\n"


def test_a_traced_step_leaves_the_weight_of_the_other_branch_alone(device):
    used, idle = fh.Variable(2.0), fh.Variable(4.0)
    optimizer = fh.optim.SGD(0.5, weight_decay=0.25)

    def step(choice):
        with fh.GradientTape() as tape:
            loss = fh.cond(choice, lambda: used * used, lambda: idle * idle)
        optimizer.apply(tape.gradient(loss, [used, idle]), [used, idle])

    step(fh.asarray(True))
    assert (float(used), float(idle)) == (-0.25, 4)
    traced = fh.function(step)
    traced(fh.asarray(True))
    assert (float(used), float(idle)) == (0.03125, 4)
    traced(fh.asarray(False))
    assert (float(used), float(idle)) == (0.03125, -0.5)


def writes_in_branches(x):
    outer = x * 1
    tail = outer[1:]

    def innermost():
        tail[0] = x[2] ** 2
        return x

    def if_true():
        outer[0] = x[1] ** 2
        own = fh.zeros(4)
        own[1] = x[0]
        return own + fh.cond(x[1] > 0, innermost, lambda: outer)

    def if_false():
        outer[...] *= 3
        return outer

    return (fh.cond(x[0] > 0, if_true, if_false) * outer).sum() + tail.sum()


@pytest.mark.parametrize("f", [writes_in_branches, fh.grad(writes_in_branches)])
def test_a_write_in_a_branch_reaches_only_the_examples_that_take_it(f):
    xs = fh.asarray([[1.0, 2, 3, 4], [2, -1, 3, -2], [-1, 2, -3, -4], [-1, -2, -3, -1]])
    close(fh.vmap(f)(xs), fh.stack([f(x) for x in xs]))


def test_clipping_takes_the_gradient_of_a_dataclass():
    kind = dataclasses.make_dataclass("Weights", ["w", "b"])
    clipped, norm = fh.optim.clip_by_global_norm(kind(fh.asarray([3.0, 4.0]), None), 1)
    assert clipped.b is None
    close((clipped.w, norm), (np.array([0.6, 0.8]), 5.0))
