"""Calls of what only `farhand.numpy` has, in the notation of `calls.py`."""

import numpy as np

from tests.numpy.parity.calls import each, lines

UFUNCS = [
    *each("np.%(x)", "bitwise_count frexp modf spacing fix i0 sinc iscomplex isreal isneginf"),
    *each("np.%(x, y)", "float_power fmax fmin fmod gcd heaviside lcm ldexp logaddexp2"),
    *each("np.%(y, x)", "fmax fmod array_equiv"),
    *each(
        "np.%.reduce(x, axes, keepdims=flag)",
        "bitwise_and bitwise_xor fmin gcd hypot logaddexp logical_xor subtract",
    ),
    *each("np.%.accumulate(t, k)", "minimum fmax logaddexp bitwise_or subtract divide"),
    *each("np.%.reduceat(v, [0, 2, 1, 0])", "add maximum subtract"),
    *each("np.%.reduceat(t.reshape(6, 3), [1, 2, 5])", "add minimum fmax"),
    *each("np.%.at(v, [0, 2, 0, -1, 0], s)", "multiply minimum subtract divide"),
    *each("np.emath.%(x)", "sqrt log log2 log10 arccos arcsin arctanh"),
    *lines("""
        np.fmax.reduce(x, initial=0, where=b); np.subtract.reduce(r, 1, initial=1)
        np.subtract.reduce(x, initial=1, where=b); np.bitwise_or.reduce(x, where=b)
        np.add.reduceat(t, [0, 2], 2, d); np.negative.at(v, [1, 1, 2])
        np.multiply.at(t, (0, [1, 1]), w); np.minimum.at(t, (0, 1, 2), 1)
        np.maximum.at(r, (i % 2, 0), 1)
        np.add.at(r, ([0, 0], [1, 1]), [1, 2]); np.multiply.outer(v, w, dtype=d)
        np.sqrt(x, dtype=d); np.divide(y, x, out=e, where=x != 0)
        np.add(x, e, out=o, casting='unsafe'); np.less(x, 1, out=e, where=b)
        np.less(x, np.asarray(y), out=e, where=b)
        np.divmod(x, e, out=(e, None)); np.isposinf(x, o); np.matvec(r, w); np.vecmat(w, m)
        np.vecdot(t, t, axis=k, keepdims=flag); np.matmul(t, t, axes=[(0, 2), (2, 0), (1, 0)])
        np.emath.logn(2, x); np.emath.power(x, k); np.clip(x, 0, 1, out=e, where=b)
        np.isclose(x, e, [0.1], 0.5)
    """),
]

STATISTICS = [
    *each("np.%(x, axes, keepdims=flag)", "nanprod nanmedian"),
    *each("np.%(x, a)", "nanargmax nanargmin nancumsum nancumprod"),
    *each("np.%(x, axes, initial=1, where=b)", "nanmax nanmin nansum"),
    *each("np.%(x, axes, where=b)", "nanmean nanvar"),
    *each(
        "np.quantile(x, [0, 0.25, 0.5, 0.7, 1], axes, method='%')",
        """inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen
        weibull median_unbiased normal_unbiased lower higher midpoint nearest""",
    ),
    *each("np.histogram(np.append(m, f), '%')", "auto doane fd rice scott sqrt sturges"),
    *lines("""
        np.nanquantile(x, 0.3, axes, keepdims=flag); np.nanpercentile(x, [10, 50], axes)
        np.nanquantile(x, [0.5], axes, method='lower')
        np.std(r, 1, mean=r.mean(1, keepdims=True), correction=1)
        np.quantile(r, [0, 0.4], 1, method='inverted_cdf', weights=[0, 2, 1])
        np.nanpercentile(v, 50, method='inverted_cdf', weights=[3, 1, 1])
        np.average(x, axes, returned=True); np.average(t, (2, 1), [[1, 2]] * 3, True)
        np.cov(r, fweights=[1, 2, 3], aweights=[0.5, 1, 2]); np.cov(v, aweights=[1, 2, 4], ddof=0)
        np.histogram_bin_edges(x, 4); np.histogram2d(v, f, 2); np.histogramdd(r.T, (2, [-1, 0, 3]))
        np.histogram2d(v, f, [-2, 0, 2], weights=[1, 2, 3]); np.digitize(x, [2, 0, -1], flag)
        np.histogramdd([v, f], 2, [(-1, 2), None], True); np.apply_over_axes(np.sum, t, (0, -1))
    """),
]

SIGNALS = [
    *each("np.convolve(t.ravel(), f, '%')", "full same valid"),
    *each("np.correlate(f[:2], t.ravel(), '%')", "full same valid"),
    *each("np.%(k * 2 - 1)", "bartlett blackman hamming hanning"),
    *each("np.%(v, f[:2])", "polyadd polysub polymul convolve"),
    *lines("""
        np.kaiser(k + 2, 4); np.ediff1d(x); np.ediff1d(v, w, [1, 2]); np.unwrap(t * 3, axis=k)
        np.unwrap(np.array([0, 3, 9, 7]), period=4); np.gradient(f * 1, [0, 1, 3])
        np.gradient(t, 2, axis=0, edge_order=2); np.gradient(f * 1, [0, 1, 3], edge_order=2)
        np.interp(x, [3, 0, 1], f, period=4); np.interp(x, [0], f[:1], 5); np.correlate(v, w)
        np.polyval(f, x); np.polyval([1, 2], x); np.polyder(v, k); np.polyint(v, k)
        np.polyint(v, 2, [1, 2]); np.polydiv(f, [2, 1]); np.poly(f); np.poly(m)
        np.sort(np.roots(np.append(m[1], 0))); np.polyfit([0, 1, 3], f, 1)
        np.polyfit(m[0], m, 1, w=[1, 2, 3], cov=True); np.polyfit(m[0], f, 1, full=True)
        np.vander(f, k, flag); np.fft.fft(x, out=o)
    """),
]

ARRANGING = [
    *each("np.%(x)", "asanyarray ascontiguousarray asfortranarray asarray_chkfinite require"),
    *each("np.%(x)", "diagflat sort_complex common_type"),
    *each("np.%(x, e)", "union1d intersect1d setdiff1d setxor1d extract"),
    *each("np.%(m, k)", "tril_indices_from triu_indices_from"),
    *each("np.%(3, k, 4)", "tril_indices triu_indices"),
    *each("np.pad(x, (1, 4), '%')", "maximum median minimum linear_ramp"),
    *each("np.pad(x, (7, 2), '%', reflect_type='odd')", "reflect symmetric"),
    *each("np.take(x, [-7, 1, 9], a, mode='%')", "wrap clip"),
    *lines("""
        x.flat[k]; x.flat[::2]; x.flat[1:] = [1, 2]; x.flat = s; t.flat[:1] *= 2; list(x.flat)
        t.flags.writeable; t.flags.c_contiguous; t.flags['F']; np.isfortran(r); t.strides; x.view()
        x.copy().view('uint8').copy(); x.tobytes(); x.put(0, 1); x.take([9], mode='clip')
        v.compress([1, 0]); i.choose([v, w], mode='clip'); v.partition([0, 1])
        np.isscalar(t); x.copy('C'); x.argsort(stable=True)
        v[v.argpartition([0, 1])]; x.astype(d, casting='safe')
        np.pad(r, 2, 'mean', stat_length=(1, 2)); np.pad(r, 2, 'linear_ramp', end_values=(1, 2))
        np.pad(x, 0, 'empty'); np.resize(x, (2, 5)); np.block([[r, r], [w, w]]); np.block([x, e])
        np.delete(x, k, a); np.delete(x, i); np.delete(t, slice(k, None, 2), 2)
        np.delete(t, [2, 0], 0); np.delete(v, slice(k)); np.insert(x, k, 1, a)
        np.insert(v, [2, 0, 2], f); np.insert(t, 1, [1, 2, 3], 1); np.insert(r, slice(2), 7, 1)
        np.concatenate([x, e], dtype=d); np.vstack([x, e], dtype=d, casting='unsafe')
        np.compress([0, 1, 1], x, a); np.choose(i, [v, w]); np.choose(i, [1, 2.5], mode='wrap')
        np.select([b, x > 0], [e, y], s); np.piecewise(x, [x > 0], [lambda part: part * part, 1])
        np.put(x, [0, -1, 7], [1, 2], 'wrap'); np.putmask(x, b, [1, 2]); np.place(x, b, [1, 2])
        np.fill_diagonal(t[:2, :, :2], [1, 2]); np.fill_diagonal(t[:, :, 0], 1, flag)
        np.ix_(v > 0, [1]); np.put_along_axis(r, np.array([[0], [2]]), s, 1); np.diag_indices(3, k)
        np.diag_indices_from(x); np.mask_indices(3, np.triu, k)
        np.unravel_index(i + 1, (2, 2), order); np.ravel_multi_index((i, i), (3, 4))
        np.ravel_multi_index((i, [1]), (2, 3), ('wrap', 'clip'), 'F'); np.lexsort((x, e))
        np.lexsort(r); np.unique(t > 0, True, True, True, k); np.unique(x, equal_nan=False)
        np.intersect1d(x, e, False, True); np.packbits(x > 0, a); np.packbits(t, bitorder='little')
        np.unpackbits((t > 0).astype('uint8') * 77, 1, k); np.trim_zeros(x * b, 'f')
        np.min_scalar_type(v); np.meshgrid(v, w, sparse=True)
        np.lib.stride_tricks.sliding_window_view(t, (2, 2), (0, k))
        np.lib.stride_tricks.as_strided(t.copy(), (2, 3, 2), (t.itemsize, 2 * t.itemsize, 0))
    """),
]

MAKING = lines("""
    xp.logspace(0, 2, k + 2)
    np.identity(3, d); np.tri(2, 3, k, d); np.indices((2, 3), d); np.indices((2, 3), sparse=True)
    np.fromfunction(lambda row, column: row - column, (2, 3))
    np.logspace(0, f, 3, flag, 2.0, axis=-1); np.logspace(-1, 1, 3, base=[2, 3])
    np.geomspace(1, m[1], 4, flag); np.geomspace(-1, -8j, 4)
    np.linspace(0, f, 4, flag, True, axis=1); np.array(x, ndmin=2); np.zeros(2, like=x)
    np.ones_like(x, shape=(2,)); np.mgrid[0:2, 1:2:0.5]; np.ogrid[:2, 0:1:3j]; np.mgrid[1:4]
    np.r_[v, 0, 1:3]; np.r_['0,2', v, w]; np.r_['1,2,0', v, w]; np.c_[v, w]; np.c_[r.T, v]
    np.float32(v); np.fromiter(range(3), d); np.frombuffer(bytearray(8), 'int16')
    np.fromstring('1 2', sep=' '); np.loadtxt(['1 2', '3 4'])
    np.genfromtxt(['1,2', '3,'], delimiter=',')
""")

ALGEBRA = [
    *each("np.linalg.cond(m, %)", "None -2 1 'fro'"),
    *lines("""
        np.cross(t, t, axis=0); np.einsum_path('ij,j', r, w)
        np.linalg.multi_dot([v, m, r.T, r, w]); np.linalg.tensorinv(m.reshape(3, 1, 3))
        np.linalg.tensorsolve(m[None], f[None]); np.sort(np.linalg.eigvals(m))
        np.linalg.matrix_rank(v); np.linalg.eigvalsh(np.triu(m), 'U'); abs(np.linalg.qr(m, 'r'))
        np.linalg.pinv(m, 0.5); np.linalg.matrix_rank(m, 4.0); np.linalg.svd(m, compute_uv=False)
    """),
]

if hasattr(np, "minmax"):
    STATISTICS += lines("""
        np.minmax(x, axes, keepdims=flag); np.minmax(x, axes, initial=(1, 2), where=b)
    """)
if hasattr(np, "top_k"):  # which leaves the order of ties open
    STATISTICS += lines("""
        np.top_k(t, 2, axis=k)[0]; np.top_k(t, 9, axis=None, mode='smallest')[0]
        np.top_k(np.array([3, 9, 1, 4]), 3); np.top_k(v, 3)[0]; xp.top_k(f, 2)[0]
    """)

# Later versions of NumPy have dropped these, so there is nothing to compare with.
if np.lib.NumpyVersion(np.__version__) < "2.5.0":
    ARRANGING.append("np.row_stack([x, e])")
    ALGEBRA += lines("np.cross(r, f[:2]); np.cross(r.T, r.T)")

FAMILIES = {
    "ufuncs": UFUNCS,
    "statistics": STATISTICS,
    "signals": SIGNALS,
    "arranging": ARRANGING,
    "making": MAKING,
    "algebra": ALGEBRA,
}
