# Recursive least squares, on the windows of filters.pxi.
#
# Needs filters/filters, simd/arithmetic, simd/vectors.

cdef double RLS_FIRST_VARIANCE = 1e4, RLS_MOST_VARIANCE = 1e10  # of a weight, times its input squared


cdef struct Rls:  # the inverse correlation matrix is U D U', with U unit upper triangular
    Py_ssize_t n
    double forgetting
    double* U  # column j is padded(j + 1) numbers, and the columns lie end to end
    double* D
    double* peak  # the largest square that each input has had
    double* gain


cdef inline void bound_variances(Rls* rls, const double* x) noexcept nogil:
    """Forget, up to a ceiling that inputs of zero cannot pass. A variance of 0 waits for an input's scale."""
    cdef Py_ssize_t j
    cdef double square, growth = 1 / rls.forgetting
    for j in range(rls.n):
        square = x[j] * x[j]
        if rls.D[j] == 0 and square > 1e-250:
            rls.D[j] = RLS_FIRST_VARIANCE / square
        rls.peak[j] = max(rls.peak[j], square)
        rls.D[j] *= growth
        if rls.D[j] * rls.peak[j] > RLS_MOST_VARIANCE:
            rls.D[j] = RLS_MOST_VARIANCE / rls.peak[j]


cdef inline double update_factors(Rls* rls, const double* x) noexcept nogil:
    """Bierman's update, which keeps P positive definite. Leaves P x in `gain` and returns 1 / (1 + x'P x)."""
    cdef double* column = rls.U
    cdef double* gain = rls.gain
    cdef double f, v, before, spread = 1, inverse = 1
    cdef vec products, old, shift
    cdef Py_ssize_t j, k
    memset(gain, 0, padded(rls.n) * sizeof(double))
    for j in range(rls.n):
        products = splat(0)
        for k in range(j // LANES + 1):
            products += load(column + k * LANES) * load(x + k * LANES)
        f = total(products)
        v, before, shift = rls.D[j] * f, spread, splat(f * inverse)
        spread += f * v
        inverse = 1 / spread
        rls.D[j] *= before * inverse
        for k in range(j // LANES + 1):
            old = load(column + k * LANES)
            store(column + k * LANES, old - shift * load(gain + k * LANES))
            store(gain + k * LANES, load(gain + k * LANES) + old * v)
        column += padded(j + 1)
    return inverse


def adapt_rls(
    const double[::1] samples, bint signal, const double[::1] targets, double[::1] outputs,
    double[::1] errors, double[::1] weights, double[::1] record, double forgetting,
):
    """Update `weights` and `record`, and write outputs and errors. False on failure.

    `record` holds D, the peaks, and the part of each column of U that lies above the diagonal.
    """
    cdef Windows X = windows_of(samples, signal, weights.shape[0], targets.shape[0])
    cdef Py_ssize_t t, j, n = X.n_taps, width = padded(n)
    if record.shape[0] != n * (n + 3) // 2:
        raise ValueError("The filter's state is not that of an RLS filter with its number of taps.")
    cdef Scratch space = Scratch(3 * width + width * (width + LANES) // 2)
    cdef double* x = space.data
    cdef double* w = x + width
    cdef Rls rls = Rls(n, forgetting, w + 2 * width, &record[0], &record[n], w + width)
    cdef double* above = rls.peak + n
    cdef double* column = rls.U
    with nogil:
        memcpy(w, &weights[0], n * sizeof(double))
        for j in range(n):
            memcpy(column, above + j * (j - 1) // 2, j * sizeof(double))
            column[j] = 1
            column += padded(j + 1)
        for t in range(X.count):
            copy_taps(&X, x, X.x + t * X.stride)
            outputs[t] = dot(x, w, width)
            errors[t] = targets[t] - outputs[t]
            bound_variances(&rls, x)
            add_scaled(w, errors[t] * update_factors(&rls, x), rls.gain, width)
        memcpy(&weights[0], w, n * sizeof(double))
        column = rls.U
        for j in range(n):
            memcpy(above + j * (j - 1) // 2, column, j * sizeof(double))
            column += padded(j + 1)
    return all_finite(weights) and all_finite(record)
