# Arithmetic on whole vectors of coefficients, in one trip through memory and with no threads.


def inner(const double[::1] a, const double[::1] b):
    """a'b."""
    return dot(&a[0], &b[0], min(a.shape[0], b.shape[0]))


def add_multiple(double[::1] out, double factor, const double[::1] x):
    """out += factor * x."""
    add_scaled(&out[0], factor, &x[0], min(out.shape[0], x.shape[0]))


def all_finite(const double[::1] x):
    cdef vec poison = splat(0)
    cdef Py_ssize_t j = 0
    while j < x.shape[0]:
        poison += load_first(&x[j], min(<Py_ssize_t>LANES, x.shape[0] - j)) * 0.0
        j += LANES
    return total(poison) == 0


def add_then_inner(double[::1] out, double scale, double factor, const double[::1] x, const double[::1] other):
    """out = scale * out + factor * x, and then out'other, in one trip through memory."""
    cdef Py_ssize_t j = 0, left, n = min(out.shape[0], x.shape[0], other.shape[0])
    cdef vec value, sums = splat(0)
    while j + LANES <= n:
        value = load(&out[j]) * scale + load(&x[j]) * factor
        store(&out[j], value)
        sums += value * load(&other[j])
        j += LANES
    if j < n:
        left = n - j
        value = load_first(&out[j], left) * scale + load_first(&x[j], left) * factor
        store_first(&out[j], value, left)
        sums += value * load_first(&other[j], left)
    return total(sums)


def add_ridge(double[::1] sums, const double[::1] ridge, const double[::1] theta):
    """Add ridge * theta to the gradient in `sums`, and return their loss plus sum(ridge * theta**2) / 2."""
    cdef Py_ssize_t j, width = theta.shape[0] // ridge.shape[0]
    cdef double squares = 0
    if width == 1:
        for j in range(ridge.shape[0]):
            sums[1 + j] += ridge[j] * theta[j]
            squares += ridge[j] * theta[j] * theta[j]
    else:
        for j in range(ridge.shape[0]):
            if ridge[j]:
                add_scaled(&sums[1 + j * width], ridge[j], &theta[j * width], width)
                squares += ridge[j] * dot(&theta[j * width], &theta[j * width], width)
    return sums[0] + squares / 2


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
            # The data's part of the Hessian lies mostly in a few directions: its diagonal overstates the rest.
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
        step = (load_first(x + k * LANES, left) - mean * load(pull + k * LANES)) * load_first(inverse + k * LANES, left)
        store(shift + k * LANES, load(shift + k * LANES) + mean * step)
        store_first(x + k * LANES, step - common, left)
