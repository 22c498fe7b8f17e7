# Arithmetic on long vectors, in one trip through memory.
#
# Needs matrix/panels, matrix/storage, simd/vectors.


def inner(a, b):
    """a'b."""
    cdef Vector x = vector_of(a)
    return dot(x.data, numbers_of(b, x.length), x.length)


def add_multiple(array, double factor, x):
    """array += factor * x."""
    cdef Vector out = vector_of(array)
    add_scaled(out.data, factor, numbers_of(x, out.length), out.length)


def all_finite(array):
    cdef Vector x = vector_of(array)
    cdef bint found
    if x.length < 4096:  # too few to be worth letting go of the GIL
        return are_finite(x.data, x.length)
    with nogil:
        found = are_finite(x.data, x.length)
    return found


def add_then_inner(array, double scale, double factor, added, other):
    """array = scale * array + factor * added, and then array'other."""
    cdef Vector out = vector_of(array)
    cdef const double* x = numbers_of(added, out.length)
    cdef const double* y = numbers_of(other, out.length)
    cdef Py_ssize_t j = 0, left
    cdef vec value, even = splat(0), odd = splat(0)  # two sums, since each addition waits for the last
    while j + LANES <= out.length:
        prefetch_far(y + j + 512)
        value = load(out.data + j) * scale + load(x + j) * factor
        store(out.data + j, value)
        even, odd = odd + value * load(y + j), even
        j += LANES
    if j < out.length:
        left = out.length - j
        value = load_first(out.data + j, left) * scale + load_first(x + j, left) * factor
        store_first(out.data + j, value, left)
        even += value * load_first(y + j, left)
    return total(even + odd)


def add_ridge(sums, strengths, coefficients):
    """Add ridge * theta to the gradient in `sums`, and return their loss plus sum(ridge * theta**2) / 2."""
    cdef Vector ridge = vector_of(strengths), theta = vector_of(coefficients)
    cdef Py_ssize_t j, width = theta.length // ridge.length
    cdef double* gradient = vector_of(sums).data + 1
    cdef double squares = 0
    if width == 1:
        for j in range(ridge.length):
            gradient[j] += ridge.data[j] * theta.data[j]
            squares += ridge.data[j] * theta.data[j] * theta.data[j]
    else:
        for j in range(ridge.length):
            if ridge.data[j]:
                add_scaled(gradient + j * width, ridge.data[j], theta.data + j * width, width)
                squares += ridge.data[j] * dot(theta.data + j * width, theta.data + j * width, width)
    return (gradient - 1)[0] + squares / 2


def invert_diagonal(
    double[:, ::1] sums, double[:, ::1] squares, const double[::1] ridge, bint fit_intercept, double tolerance
):
    """Turn the sums of h x and h x**2 into the means and inverse spreads that `solve_diagonal` takes."""
    cdef Py_ssize_t j, k
    cdef double mean, spread
    for j in range(sums.shape[0] - 1, -1, -1):
        for k in range(sums.shape[1]):
            mean = sums[j, k] / sums[0, k] if j and fit_intercept and sums[0, k] > 0 else 0
            spread = squares[j, k] - mean * sums[j, k]
            if spread <= tolerance * squares[j, k] or not (j or fit_intercept):
                spread = 0
            # The data's curvature lies mostly in a few directions, so its diagonal overstates the rest.
            spread = (0.4 if j else 1.0) * spread + ridge[j]
            sums[j, k], squares[j, k] = mean, 1 / spread if spread > 1e-300 else 0


def solve_diagonal(const double[:, ::1] means, const double[:, ::1] inverse, double[::1] x):
    """x = T diag(inverse) T'x, where T moves each output's intercept from its column means to the origin."""
    cdef Py_ssize_t j, k, size = means.shape[0], width = means.shape[1]
    cdef Scratch memory = Scratch(2 * padded(width))
    cdef double* pull = memory.data
    cdef double* shift = pull + padded(width)
    memcpy(pull, &x[0], width * sizeof(double))
    if width == 1:
        for j in range(size):
            x[j] = (x[j] - means[j, 0] * pull[0]) * inverse[j, 0]
        x[0] -= dot(&means[0, 0], &x[0], size)
        return
    for j in range(size):
        solve_classes(&x[j * width], &means[j, 0], &inverse[j, 0], pull, shift, width)
    cdef double mean_shift = sum_of(shift, width) / width
    for k in range(width):
        x[k] -= shift[k] - mean_shift


cdef inline void solve_classes(
    double* x, const double* means, const double* inverse, const double* pull, double* shift, Py_ssize_t width
) noexcept nogil:
    """One column of `solve_diagonal` for softmax, whose steps sum to zero over the classes."""
    cdef Py_ssize_t k, left
    cdef vec step, sums = splat(0)
    for k in range(padded(width) // LANES):
        left = min(<Py_ssize_t>LANES, width - k * LANES)
        step = load_first(x + k * LANES, left) - load_first(means + k * LANES, left) * load(pull + k * LANES)
        sums += step * load_first(inverse + k * LANES, left)
    cdef vec mean, common = splat(total(sums) / width)
    for k in range(padded(width) // LANES):
        left = min(<Py_ssize_t>LANES, width - k * LANES)
        mean = load_first(means + k * LANES, left)
        step = load_first(x + k * LANES, left) - mean * load(pull + k * LANES)
        step *= load_first(inverse + k * LANES, left)
        store(shift + k * LANES, load(shift + k * LANES) + mean * step)
        store_first(x + k * LANES, step - common, left)


def add_deviations(
    const double[::1] y, predictors, double shift, weights, Py_ssize_t start, Py_ssize_t stop, double[::1] out
):
    """Add the weighted sums of y - predictors - shift, and of its square. The two arrays may be None."""
    cdef const double* z = numbers_of(predictors, y.shape[0])
    cdef const double* w = numbers_of(weights, y.shape[0])
    cdef Py_ssize_t left
    cdef vec deviation, term, sums = splat(0), squares = splat(0)
    with nogil:
        while start < stop:
            left = min(<Py_ssize_t>LANES, stop - start)
            deviation = load_first(&y[start], left) - (load_first(z + start, left) if z else splat(0)) - shift
            term = deviation * load_first(w + start if w else &ONES[0], left)
            sums, squares = sums + term, squares + term * deviation
            start += LANES
    out[0], out[1] = out[0] + total(sums), out[1] + total(squares)
