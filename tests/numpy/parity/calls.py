"""Calls that mean the same on tensors as on arrays. `operands.Draw` says what each letter is.

`xp.f` is tried as `farhand.f`, `farhand.numpy.f` and `numpy.f`, and `np.f` as the last two. `o` is
an array of the result's shape and of any dtype.
"""


def each(form, names):
    return [form.replace("%", name) for name in names.split()]


def lines(text):
    return [call.strip() for line in text.strip().splitlines() for call in line.split(";")]


UNARY = """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor
    isfinite isinf isnan log log10 log1p log2 logical_not negative positive reciprocal sign signbit
    sin sinh sqrt square tan tanh trunc"""
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp
    logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal pow power
    remainder subtract"""
ARITHMETIC = "+ - * / // ** & | ^ << >>"

ELEMENTWISE = [
    *each("xp.%(x)", UNARY + " real imag round nan_to_num"),
    *each("np.%(x)", "angle deg2rad degrees exp2 fabs rad2deg radians rint cbrt around fix"),
    *each("xp.%(x, y)", BINARY + " isclose allclose array_equal isin"),
    *each("xp.%(y, x)", "subtract pow atan2 less maximum isclose isin"),
    *lines("""
        xp.clip(x, y, z); xp.clip(x, y, None); xp.clip(x, max=y); xp.clip(y, x, z); xp.clip(x)
        np.clip(x, y, z, o); np.clip(x, a_min=y, a_max=z, out=x); x.clip(y, z); x.clip(y, out=o)
        xp.round(x, k); x.round(k); x.round(k, o); np.round(x, 1, o); np.angle(x, True)
        xp.where(b, x, y); xp.where(x, y, z); xp.where(x); np.divmod(x, y)
        xp.isclose(x, y, 0.1, 0.5, True); xp.array_equal(x, x, flag)
        xp.nan_to_num(x, nan=1, posinf=2, neginf=-3); np.nan_to_num(x, False); np.add(x, y, o)
        np.multiply(x, y, out=x); np.exp(x, out=o); np.add(x, y, dtype=d)
        np.add(x, y, out=e, where=b); np.modf(x, e, None); np.subtract.outer(x, y)
    """),
]

OPERATORS = [
    *each("x % y", ARITHMETIC + " % == != < <= > >="),
    *each("y % x", ARITHMETIC + " % == <"),
    *each("x %= y", ARITHMETIC + " %"),
    *lines("""
        -x; +x; ~x; abs(x); divmod(x, y); divmod(y, x); r @ v; [1, 2] @ r; x @ y; y @ x
        r @= m; bool(x); int(x); float(x); complex(x); operator.index(x); len(x); list(x); s in x
        copy.copy(x); copy.deepcopy(x); pickle.loads(pickle.dumps(x, 4)); x[k]; x[...]; x[()]
        x[k:]; x[..., k]; x[b]; x[i]; t[i, :, i]; x[flag]; x[k] = s; x[...] = y; x[b] = s; v[i] = s
        x[k] += s; x[b] *= s; x[::-1] = x; v[1:] += v[:-1]; x.real = y; x.imag = y; x[None]
        r[0], r[1] = r[1], r[0]; v[0], v[1] = v[1], v[0]
    """),
]

REDUCTIONS = [
    *each("xp.%(x, axes, keepdims=flag)", "all any count_nonzero max mean min prod std sum var"),
    *each(
        "np.%(x, axes, keepdims=flag)",
        "amax amin average nanmax nanmean nanmin nanstd nansum nanvar ptp",
    ),
    *each("x.%(axes, None, o, flag)", "sum prod mean"),
    *each("np.%(x, axes, o, flag)", "all any max min"),
    *each("x.%(axes, out=o)", "all any max min"),
    *each("x.%(axes, where=b)", "all any sum prod mean var std"),
    *each("x.%(axes, initial=s)", "sum prod max min"),
    *each("np.%(x, axes, initial=1, where=b)", "sum prod max min"),
    *each("np.%(x, axes, out=o)", "sum median nansum ptp"),
    *each("xp.%(x, axes, d)", "sum prod"),
    *each("x.%(axes, 'complex128')", "mean var"),
    *each("x.%(axes, None, o, 1, flag)", "var std"),
    *each("xp.%(x)", "argmax argmin cumsum cumprod cumulative_sum"),
    *each("xp.%(x, a, keepdims=flag)", "argmax argmin"),
    *each("x.%(a, d)", "cumsum cumprod"),
    *each("x.%(a, out=o)", "cumsum cumprod argmax argmin"),
    *each("xp.%(x, axis=a, include_initial=flag)", "cumulative_sum cumulative_prod"),
    *each("np.%.reduce(x)", "add multiply maximum minimum logical_and logical_or subtract"),
    *each("np.%.accumulate(x, a)", "add multiply maximum"),
    *lines("""
        np.add.reduce(x, axes, out=o); np.add.accumulate(x, out=o); np.maximum.reduce(x, initial=1)
        np.add.reduce(x, dtype=d); np.add.at(v, i, s); np.maximum.at(v, i, 1); xp.median(x, axes)
        xp.median(t, 1, keepdims=True); xp.var(x, axes, ddof=k); np.nanvar(x, axes, ddof=1)
        np.nansum(x, axes, d); np.average(x, axes, e); np.average(t, 0, w)
        np.median(v.copy(), overwrite_input=True); xp.quantile(x, 0.3, axes)
        xp.percentile(x, [10, 50], axes, keepdims=flag); xp.quantile(v, s); xp.histogram(x, 3)
        xp.histogram(x, [-1, 0, 2], weights=e); xp.histogram(x, 2, (0, 2), True); xp.cov(r)
        xp.cov(v, w, flag, flag); xp.cov(x); np.corrcoef(r); np.corrcoef(v, w); xp.diff(x, k, a)
        xp.diff(x, prepend=s); xp.diff(x, append=e); xp.bincount(i); xp.bincount(f, w, 5)
        np.gradient(x); np.gradient(v, s); np.trapezoid(x); np.trapezoid(r, w)
        np.trapezoid(v, dx=s); np.interp(x, [-1, 0, 2], w); np.interp(x, [0, 1, 2], f, s, 7)
        np.digitize(x, [-1, 0, 2], flag)
    """),
]

SHAPES = [
    *each("x.%", "T mT real imag shape dtype ndim size itemsize nbytes"),
    *each(
        "x.%()",
        "copy conj conjugate flatten ravel squeeze transpose nonzero item tolist sort argsort",
    ),
    *each(
        "xp.%(x)",
        """flip matrix_transpose nonzero squeeze transpose unstack sort unique unique_all
        unique_counts unique_inverse""",
    ),
    *each(
        "np.%(x)",
        """argwhere atleast_1d atleast_2d atleast_3d copy flatnonzero fliplr flipud
        iscomplexobj isrealobj ndim ravel shape size real_if_close trim_zeros""",
    ),
    *each("xp.%(x, k)", "diag tril triu repeat roll tile split array_split"),
    *each("xp.%(x, a)", "expand_dims flip squeeze sort"),
    *each("xp.%([x, e])", "concat concatenate hstack stack vstack"),
    *each("np.%([x, e])", "column_stack dstack"),
    *each("np.%(t, k)", "dsplit hsplit vsplit rot90 rollaxis diagonal"),
    *each("xp.pad(x, (1, 2), '%')", "constant edge reflect symmetric wrap"),
    *each(
        "np.%",
        """shares_memory(x,x[k:]) shares_memory(t[:,0],t[:,1]) may_share_memory(t[:,0],t[:,1])
        may_share_memory(x,e)""",
    ),
    *lines("""
        xp.reshape(x, -1); x.reshape(k, -1); xp.reshape(x, x.shape[::-1], copy=flag)
        x.reshape(x.shape); np.reshape(x, x.shape[::-1], order); np.ravel(x, order)
        x.flatten(order); t.transpose(1, 2, 0).ravel(order); np.asarray(x).T.reshape(-1)
        x.reshape(-1, order=order); x.swapaxes(a, 0); np.swapaxes(x, a, -1); np.size(x, a)
        xp.permute_dims(t, (1, -1, 0)); t.transpose(2, 0, 1); xp.moveaxis(x, a, 0); x.squeeze(axes)
        xp.flip(x, axes); np.rollaxis(t, 2, k); np.rot90(t, k, (2, 0)); np.atleast_2d(x, y)
        x.diagonal(k); t.diagonal(k, 2, 0); xp.broadcast_to(x, (2, *x.shape))
        xp.broadcast_arrays(x, e); xp.broadcast_shapes(x.shape, (k,)); xp.meshgrid(v, w)
        xp.meshgrid(x, indexing='ij'); xp.concat([x, y], None); xp.concat([x, x], a)
        xp.stack([x, y], -1); xp.hstack([v, s]); np.concatenate([x, e], 0, o)
        np.stack([x, e], out=o); np.append(x, y); np.append(x, e, a); xp.roll(x, k, axes)
        x.repeat(2, a); xp.repeat(v, i); xp.tile(x, (2, 1)); xp.split(x, [1, 5], a)
        xp.pad(x, 1, constant_values=s); xp.pad(r, ((1, 0), (0, 2)), constant_values=(1, 2))
        np.pad(x, 1, 'mean'); xp.take(x, i); x.take(i, a); x.take(k, a); np.take(v, i, None, o)
        xp.take_along_axis(v, i, 0); xp.searchsorted(np.sort(v), y)
        np.sort(v).searchsorted(x, 'right'); xp.argsort(x, a, stable=True)
        xp.sort(xp.unique_values(x)); xp.unique(x, True, True, True); np.partition(v, (0, 1))
        v[np.argpartition(v, (0, 1))]; x.item(k); x.fill(s); np.fill_diagonal(m, s)
        np.fill_diagonal(r, w); np.copyto(x, y); np.copyto(dst=x, src=e, where=b); np.put(x, 0, s)
        np.putmask(x, b, s); np.place(x, b, [1]); np.put_along_axis(v, i, 1, 0); np.asarray(x)
        np.array(x); np.lib.stride_tricks.sliding_window_view(v, 2); np.ix_(i)
    """),
]

CREATION = [
    *each("xp.%(x)", "array asarray ones_like zeros_like from_dlpack"),
    *each("xp.%(y, d)", "array asarray zeros_like"),
    *each("xp.%(x.shape, d)", "ones zeros"),
    *lines("""
        xp.empty(0, d); xp.empty_like(v[:0], d); xp.full(x.shape, y); xp.full(x.shape, y, d)
        xp.full_like(x, y); xp.eye(2, 3, k, d); xp.arange(k); xp.arange(0.5, k, 0.5)
        xp.arange(5, k, -1, d); xp.linspace(s, 5, k); xp.linspace(v, w, 4, endpoint=flag)
        xp.linspace(0, 9, 4, dtype=d); xp.astype(x, d, copy=flag); x.astype(d)
        x.astype(x.dtype, copy=False); xp.asarray([x, e]); xp.result_type(x, s, d)
        xp.can_cast(x.dtype, d); np.can_cast(x, d); xp.isdtype(d, 'integral')
        float(xp.finfo(d).eps); xp.iinfo(d).max
    """),
]

PRODUCTS = [
    *each("xp.%(r, w)", "dot matmul vecdot outer linalg.matmul linalg.vecdot linalg.cross"),
    *each("np.%(x, y)", "dot inner kron outer"),
    *each("np.vdot(%)", "x,e x,x"),
    *each("xp.einsum('%', t)", "iji->ij iji->j ijk->kij ijk ...i->i... iji"),
    *each(
        "xp.linalg.%(m)",
        """cholesky det eigvalsh inv matrix_norm matrix_rank matrix_transpose norm
        pinv slogdet svdvals trace vector_norm diagonal""",
    ),
    *each("xp.linalg.%(x)", "matrix_norm norm trace vector_norm diagonal"),
    *each("xp.linalg.norm(r, %)", "1 -1 np.inf 'fro' 0,1 3,0,True"),
    *each("xp.fft.%(x)", "fft ifft rfft irfft hfft ihfft fftshift ifftshift"),
    *each("xp.fft.%(t, norm='ortho')", "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"),
    *lines("""
        xp.dot(x, s); r.dot(w); np.dot(r, w, o); r.dot(w, o); np.matmul(r, w, o); np.cross(r, w)
        np.outer(v, w, o); xp.einsum('ij,j', r, w); xp.einsum('...,->...', x, s)
        xp.einsum('...', x); np.einsum('ij->j', r, out=o); np.einsum(m, [0, 0], [0])
        np.einsum('ij,j', r, w, dtype=d); xp.tensordot(x, y, 0); xp.tensordot(v, w, 1)
        xp.linalg.tensordot(t, r); xp.linalg.outer(v, w); xp.trace(x, k); t.trace(k, 0, 2, d)
        np.trace(t, 0, 0, 2, None, o); xp.linalg.solve(m, f); xp.linalg.lstsq(m[:, :2], f)
        xp.linalg.matrix_power(m, k); xp.linalg.eigh(m).eigenvalues; xp.linalg.svd(m).S
        abs(xp.linalg.qr(m).R); xp.sort(xp.linalg.eig(m).eigenvalues.real)
        xp.sort(xp.linalg.eigvals(m).real)
        xp.linalg.vector_norm(x, axis=axes, ord=k, keepdims=flag); xp.linalg.norm(m, 2)
        xp.linalg.norm(m, 'nuc'); xp.fft.fft(x, k, a); xp.fft.irfft(v, k); xp.fft.fftshift(x, axes)
        xp.fft.fftfreq(k + 3, 0.5); xp.fft.rfftfreq(k + 3)
    """),
]

FAMILIES = {
    "elementwise": ELEMENTWISE,
    "operators": OPERATORS,
    "reductions": REDUCTIONS,
    "shapes": SHAPES,
    "creation": CREATION,
    "products": PRODUCTS,
}
