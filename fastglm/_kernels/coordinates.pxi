# Coordinate descent on a quadratic model of the loss, plus a penalty.
#
# The loop sees a model only through `slope` and `move`. Coefficients are flat, with `width` of them for the
# intercept and then for each column.

from libc.math cimport copysign, exp, fabs, pow, sqrt

cdef enum:
    SWEEPS = 5  # between accelerations

cdef enum:  # which coefficients a sweep visits
    ZEROS = 1
    NONZEROS = 2


cdef inline double shrink(double a, double b, double strength, double power) noexcept nogil:
    """The w >= 0 that minimises a w**2 / 2 - b w + strength w**power, for a > 0."""
    cdef double w, pull, change
    cdef int _
    if b <= 0:
        return 0
    if strength == 0 or power == 1:
        return max(b - strength, 0.0) / a
    if power == 0:
        return b / a if b * b > 2 * a * strength else 0
    if power < 1:
        w = pow(2 * strength * (1 - power) / a, 1 / (2 - power))  # the least that does as well as zero
        if b <= a * w * (2 - power) / (2 - 2 * power):
            return 0
    w = b / a if power < 1 else min(b / a, pow(b / (strength * power), 1 / (power - 1)))
    for _ in range(50 if w > 1e-290 else 0):  # Newton's method in log(w), where the slope is convex
        pull = strength * power * pow(w, power - 1)
        change = (a * w + pull - b) / (a * w + (power - 1) * pull)
        w *= exp(-change)
        if not change > 1e-9:
            break
    return w


cdef inline double raised(double w, double power) noexcept nogil:
    return fabs(w) if power == 1 or w == 0 else pow(fabs(w), power)


cdef class Quadratic:
    """g'd + d'Hd / 2 + sum(factors * (strength * |w|**power + ridge * w**2 / 2)), with w = anchor + d."""

    cdef Py_ssize_t size, width, first  # the loop visits the coefficients from `first`
    cdef double strength, ridge, power
    cdef bint positive
    cdef bint frozen  # zeros stay, and a concave penalty is replaced by its tangent
    cdef Scratch vectors
    cdef double* factors
    cdef double* diagonal
    cdef double* anchor
    cdef double* gradient
    cdef double* w
    cdef double* target
    cdef Py_ssize_t n_switched  # coefficients that the last sweep took to or from zero
    cdef readonly Py_ssize_t n_sweeps

    cdef allocate(self, const double[::1] factors, Py_ssize_t width, double power, bint positive):
        cdef Py_ssize_t j, size = (1 + factors.shape[0]) * width
        self.size, self.width, self.power, self.positive = size, width, power, positive
        self.vectors = Scratch(6 * size)
        self.factors, self.diagonal = self.vectors.data, self.vectors.data + size
        self.anchor, self.gradient = self.diagonal + size, self.diagonal + 2 * size
        self.w, self.target = self.gradient + size, self.gradient + 2 * size
        for j in range(width, size):
            self.factors[j] = factors[j // width - 1]

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        """The derivative of g'd + d'Hd / 2 in coefficient j."""
        return 0

    cdef void move(self, Py_ssize_t j, double step) noexcept nogil:
        """Bring the slopes up to date with a step in coefficient j."""

    cdef int set_anchor(self, theta, gradient) except -1:
        memcpy(self.anchor, numbers_of(theta, self.size), self.size * sizeof(double))
        memcpy(self.gradient, numbers_of(gradient, self.size), self.size * sizeof(double))
        memcpy(self.w, self.anchor, self.size * sizeof(double))
        return 0

    def penalize(self, double strength, double ridge, bint frozen):
        self.strength, self.ridge, self.frozen = strength, ridge, frozen

    cdef inline double gain(self, Py_ssize_t j, double slope, double new) noexcept nogil:
        """How much the objective would fall if coefficient j became `new`."""
        cdef double old = self.w[j], step = new - old, charge = self.ridge * step * (new + old) / 2
        if self.strength:
            charge += self.strength * (raised(new, self.power) - raised(old, self.power))
        return -step * (slope + step * self.diagonal[j] / 2) - self.factors[j] * charge

    cdef double sweep(self, double negligible, int visits) noexcept nogil:
        """Minimise over each coefficient in turn; return the gain."""
        cdef Py_ssize_t j
        cdef double old, new, slope, pull, curvature, strength, power, gain, gained = 0
        self.n_switched = 0
        self.n_sweeps += 1
        for j in range(self.first, self.size):
            old = self.w[j]
            if not visits & (NONZEROS if old else ZEROS) or (self.frozen and not old and self.factors[j]):
                continue
            slope, curvature = self.slope(j), self.diagonal[j] + self.ridge * self.factors[j]
            pull = self.diagonal[j] * old - slope
            strength, power = self.strength * self.factors[j], self.power
            if self.frozen and old:
                strength, power = strength * power * raised(old, power) / fabs(old), 1
            if not curvature > 0:
                new = 0 if strength else old
            elif self.positive and j >= self.width:
                new = shrink(curvature, pull, strength, power)
            else:
                new = copysign(shrink(curvature, fabs(pull), strength, power), pull)
            if new == old:
                continue
            gain = self.gain(j, slope, new)
            # Above a power of 1, a coefficient too small to matter to the objective still has to balance.
            if gain > negligible or new == 0 or (power > 1 and fabs(new - old) > 1e-9 * fabs(new)):
                self.move(j, new - old)
                self.w[j] = new + 0.0  # never minus zero
                self.n_switched += new * old <= 0
                gained += gain
        return gained

    cdef double jump(self) noexcept nogil:
        """Go to `target`, and leave the place that we came from there; return the gain."""
        cdef Py_ssize_t j
        cdef double gained = 0
        for j in range(self.first, self.size):
            if self.target[j] != self.w[j]:
                gained += self.gain(j, self.slope(j), self.target[j])
                self.move(j, self.target[j] - self.w[j])
                self.w[j], self.target[j] = self.target[j], self.w[j]
        return gained

    cdef double try_target(self, int n_tries) noexcept nogil:
        """Go to `target`, or ever less of the way there, if that is lower."""
        cdef Py_ssize_t j, _
        cdef double gained
        for _ in range(n_tries):
            gained = self.jump()
            if gained >= 0:
                return gained
            self.jump()
            for j in range(self.size):
                self.target[j] = self.w[j] + 0.4 * (self.target[j] - self.w[j])
        return 0

    cdef inline bint has_kink(self, Py_ssize_t j) noexcept nogil:
        """Whether coefficient j should stop at zero rather than pass through it."""
        if self.positive and j >= self.width:
            return True
        return self.strength * self.factors[j] > 0 and 0 < self.power <= 1


cdef struct Column:
    const double* values
    const double* weighted  # the values times h, for a sparse column and one output
    const int64_t* rows     # NULL for a dense column
    Py_ssize_t count


@cython.final
cdef class ColumnModel(Quadratic):
    """H = X' diag(h) X, never formed: for working sets that are too large for a Gram matrix.

    `dense` has a row for each dense column, the intercept's first, and `csc` has the other columns; `order`
    is the place of each among the coefficients. `h` has a row for each output. For softmax it holds the
    weighted probabilities, and a row's Hessian is diag(h) - h h' / sum(h).
    """

    cdef Py_ssize_t n_rows
    cdef Scratch table, memory
    cdef Column* columns
    cdef object arrays
    cdef const double* h
    cdef double* changes  # of each output's linear predictor
    cdef double* common   # their mean over the classes, weighted by h
    cdef double* shares   # h over its sum in each row; zero for one output
    cdef double* extra    # on the diagonal
    cdef double* history

    def __init__(
        self, const double[:, ::1] dense, csc, const int64_t[::1] order, const double[:, ::1] h, *penalty
    ):
        cdef const double[::1] values = csc[0]
        cdef const int64_t[::1] rows = csc[1], starts = csc[2]
        cdef Py_ssize_t i, j, k, count, n = h.shape[1], width = h.shape[0], n_dense = dense.shape[0]
        self.allocate(penalty[0], width, penalty[1], penalty[2])
        self.n_rows, self.h, self.arrays = n, &h[0, 0], (dense, csc, h)
        self.table = Scratch(4 * order.shape[0])
        self.memory = Scratch((2 * width + 1) * n + (SWEEPS + 2) * self.size + values.shape[0])
        self.columns, self.changes = <Column*>self.table.data, self.memory.data
        self.common, self.shares = self.changes + width * n, self.changes + (width + 1) * n
        self.extra, self.history = self.shares + width * n, self.shares + width * n + self.size
        cdef double* weighted = self.history + (SWEEPS + 1) * self.size
        with nogil:
            for j in range(n_dense):
                self.columns[order[j]] = Column(&dense[j, 0], NULL, NULL, n)
            for j in range(order.shape[0] - n_dense):
                k, count = starts[j], starts[j + 1] - starts[j]
                self.columns[order[n_dense + j]] = Column(&values[k], weighted + k, &rows[k], count)
            for k in range(values.shape[0] if width == 1 else 0):
                weighted[k] = values[k] * h[0, rows[k]]
            for k in range(width if width > 1 else 0):
                add_scaled(self.common, 1, self.h + k * n, n)
            for k in range(width if width > 1 else 0):
                for i in range(n):
                    self.shares[k * n + i] = h[k, i] / self.common[i] if self.common[i] > 0 else 0
            for j in range(self.size):
                self.diagonal[j] = self.curvature(self.columns[j // width], j % width * n)

    cdef double curvature(self, Column x, Py_ssize_t first) noexcept nogil:
        cdef Py_ssize_t i, k
        cdef double result = 0
        for k in range(x.count):
            i = first + (x.rows[k] if x.rows else k)
            result += x.values[k] * x.values[k] * self.h[i] * max(1 - self.shares[i], 1e-12)
        return result

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        cdef Column x = self.columns[j // self.width]
        cdef const double* h = self.h + j % self.width * self.n_rows
        cdef const double* changes = self.changes + j % self.width * self.n_rows
        cdef const double* common = self.common
        cdef Py_ssize_t i, k = 0
        cdef vec sums = splat(0)
        cdef double even = 0, odd = self.gradient[j] + self.extra[j] * (self.w[j] - self.anchor[j])
        if x.rows == NULL:
            while k + LANES <= x.count:
                sums += load(x.values + k) * load(h + k) * (load(changes + k) - load(common + k))
                k += LANES
        elif self.width == 1:
            while k + 2 <= x.count:
                even += x.weighted[k] * changes[x.rows[k]]
                odd += x.weighted[k + 1] * changes[x.rows[k + 1]]
                k += 2
        for k in range(k, x.count):
            i = x.rows[k] if x.rows else k
            even += x.values[k] * h[i] * (changes[i] - common[i])
        return even + odd + total(sums)

    cdef void move(self, Py_ssize_t j, double step) noexcept nogil:
        cdef Column x = self.columns[j // self.width]
        cdef const double* shares = self.shares + j % self.width * self.n_rows
        cdef double* changes = self.changes + j % self.width * self.n_rows
        cdef double* common = self.common
        cdef Py_ssize_t k
        if x.rows == NULL:
            add_scaled(changes, step, x.values, x.count)
            for k in range(x.count if self.width > 1 else 0):
                common[k] += step * x.values[k] * shares[k]
            return
        for k in range(x.count):
            changes[x.rows[k]] += step * x.values[k]
        for k in range(x.count if self.width > 1 else 0):
            common[x.rows[k]] += step * x.values[k] * shares[x.rows[k]]

    def raise_diagonal(self, const double[::1] floor):
        """Make the curvature in each coefficient at least this."""
        cdef Py_ssize_t j
        for j in range(self.width, min(self.size, floor.shape[0])):
            self.extra[j] = max(floor[j] - self.diagonal[j], 0.0)
            self.diagonal[j] += self.extra[j]

    def expand(self, theta, gradient):
        """Make the model that of a loss with this gradient at `theta`."""
        self.set_anchor(theta, gradient)
        memset(self.changes, 0, (self.width + 1) * self.n_rows * sizeof(double))

    def improve(self, double negligible):
        """A few sweeps, and Anderson's extrapolation from them; return the gain."""
        cdef Py_ssize_t k
        cdef double gained = 0
        with nogil:
            for k in range(SWEEPS + 1):
                gained += self.sweep(negligible, NONZEROS if k else ZEROS | NONZEROS)
                memcpy(self.history + k * self.size, self.w, self.size * sizeof(double))
            if gained > 0 and self.extrapolate():
                gained += self.try_target(1)
        return gained

    cdef bint extrapolate(self) noexcept nogil:
        """Set `target` to the mixture of the latest iterates whose steps most nearly cancel."""
        cdef double[SWEEPS][SWEEPS] products
        cdef double[SWEEPS] steps, shares
        cdef Py_ssize_t a, b, j, size = self.size
        cdef double share
        memset(products, 0, sizeof(products))
        for j in range(size):
            if self.w[j]:
                for a in range(SWEEPS):
                    steps[a] = self.history[(a + 1) * size + j] - self.history[a * size + j]
                for a in range(SWEEPS):
                    add_scaled(products[a], steps[a] * self.diagonal[j], &steps[0], SWEEPS)
        for a in range(SWEEPS):
            shares[a], products[a][a] = 1, products[a][a] * (1 + 1e-10)
        for a in range(SWEEPS):  # Gauss-Jordan elimination
            if not products[a][a] > 0:
                return False
            for b in range(SWEEPS):
                share = products[b][a] / products[a][a] if b != a else 0
                add_scaled(products[b], -share, &products[a][0], SWEEPS)
                shares[b] -= share * shares[a]
        for a in range(SWEEPS):
            shares[a] /= products[a][a]
        share = sum_of(shares, SWEEPS)
        if not 0 < share < INFINITY:
            return False
        memset(self.target, 0, size * sizeof(double))
        for a in range(SWEEPS):
            add_scaled(self.target, shares[a] / share, self.history + (a + 1) * size, size)
        for j in range(size):
            if self.w[j] == 0 or (self.target[j] * self.w[j] < 0 and self.has_kink(j)):
                self.target[j] = 0
        return True

    def write_solution(self, double[::1] out):
        memcpy(<double*>numbers_of(out, self.size), self.w, self.size * sizeof(double))
