# The quadratic model as the columns themselves: sweeps of coordinate descent, with Anderson's acceleration.
#
# Sweeps are bound by memory, so the columns are float32. That rounds the curvature alone: the gradient
# comes from the data, so the optimum is where it was.
#
# Needs coordinate/coordinates, coordinate/penalties, matrix/panels, matrix/storage, simd/vectors.

from libc.stdint cimport uint32_t

cdef enum:
    FUSED = 16  # dense columns of a block that move in one pass over the rows

cdef double CANCELLED = 1e-12  # of a sum of squares: the least that centring is taken to leave


def write_packed(
    Matrix matrix, means, const double[::1] scales, float[:, ::1] out, Py_ssize_t start, Py_ssize_t stop
):
    """out[j, i] = (X[i, j] - means[j]) / scales[j], held finite: a row of weight zero may have any size."""
    cdef Panel panel = Panel.__new__(Panel, matrix, means, stop - start, 32)
    cdef Py_ssize_t i, j, stride = panel.stride
    cdef const double* x
    cdef float* packed
    cdef double inverse
    with nogil:
        while panel.advance(start, stop):
            for j in range(scales.shape[0]):
                x, packed, inverse = panel.rows + j, &out[j, panel.start], 1 / scales[j]
                fetch_far(packed + panel.capacity, panel.capacity * sizeof(float))
                for i in range(panel.count):
                    packed[i] = <float>max(min(x[i * stride] * inverse, 1e30), -1e30)


cdef struct Column:  # `scale` times `packed` if it is dense, or else times `values` in `rows`
    const float* packed
    double scale
    const float* values
    const uint32_t* rows
    Py_ssize_t count


cdef inline double entry(Column x, Py_ssize_t k) noexcept nogil:
    return x.scale * (x.packed[k] if x.packed else x.values[k])


cdef inline double product_with(Column x, const double* v) noexcept nogil:
    """x'v, without the scale. Four sums hide the latency of each."""
    cdef Py_ssize_t lane, k = 0
    cdef vec[4] wide = [splat(0), splat(0), splat(0), splat(0)]
    cdef double[4] sums = [0, 0, 0, 0]
    if x.packed:
        while k + 4 * LANES <= x.count:
            for lane in range(4):
                wide[lane] += load(x.packed + k + lane * LANES) * load(v + k + lane * LANES)
            k += 4 * LANES
        return total(wide[0] + wide[1] + wide[2] + wide[3]) + dot(x.packed + k, v + k, x.count - k)
    while k + 4 <= x.count:
        for lane in range(4):
            sums[lane] += x.values[k + lane] * v[x.rows[k + lane]]
        k += 4
    for k in range(k, x.count):
        sums[0] += x.values[k] * v[x.rows[k]]
    return sums[0] + sums[1] + sums[2] + sums[3]


@cython.final
cdef class ColumnModel(Quadratic):
    """H = X' diag(h) X, never formed: for working sets that are too large for a Gram matrix.

    `store` is a `PackedColumns`, and `h` has a row for each output. For softmax it holds the weighted
    probabilities, and a row's Hessian is diag(h) - h h' / sum(h). With one output, the intercept follows
    every move, which centres each column on its mean under h.
    """

    cdef Py_ssize_t n_rows
    cdef Scratch table, memory
    cdef Column* columns
    cdef object arrays
    cdef const double* h
    cdef bint is_unweighted
    cdef double* pulls   # h times the change in each output's linear predictor
    cdef double* common  # for softmax, their sum over the classes
    cdef double* shares  # for softmax, h over its sum in each row
    cdef double* extra   # on the diagonal
    cdef double* means   # of the columns under h, where the intercept follows
    cdef double mass     # the sum of h, where the intercept follows
    cdef double shift    # of the intercept, which is not in `pulls`

    def __init__(self, store, const double[:, ::1] h, PenaltyKernel penalty):
        cdef Py_ssize_t i, j, k, n = h.shape[1], width = h.shape[0]
        cdef double square
        self.allocate(penalty)
        if width != self.width or len(store.order) * width != self.size:
            raise ValueError("the penalty is that of another model")
        self.n_rows, self.h, self.arrays = n, &h[0, 0], (store, h)
        self.is_unweighted = width == 1 and all_equal(self.h, n, 1)
        self.memory = Scratch((2 * width + 1) * n + 2 * self.size)
        self.pulls, self.common = self.memory.data, self.memory.data + width * n
        self.shares, self.extra = self.common + n, self.common + (1 + width) * n
        self.means = self.extra + self.size
        self.find_columns(store)
        with nogil:
            if width > 1:
                for k in range(width):
                    add_scaled(self.common, 1, self.h + k * n, n)
            for k in range(width):
                for i in range(n):
                    self.shares[k * n + i] = h[k, i] / self.common[i] if self.common[i] > 0 else 0
                    self.pulls[i] = h[k, i] * max(1 - self.shares[k * n + i], 1e-12)
                for j in range(self.size // width):
                    self.add_moments(self.columns[j], j * width + k)
            if width == 1 and self.diagonal[0] > 0:
                self.mass, self.first = self.diagonal[0], 1
                for j in range(1, self.size):
                    self.means[j] /= self.mass
                    square = self.diagonal[j] - self.mass * self.means[j] ** 2
                    self.diagonal[j] = max(square, CANCELLED * self.diagonal[j])
            else:
                memset(self.means, 0, self.size * sizeof(double))

    cdef int find_columns(self, store) except -1:
        cdef const float[:, ::1] dense = store.dense
        cdef const double[::1] scales = store.scales
        cdef const float* values = <const float*>layout_of(store.values).strip.data
        cdef const uint32_t* rows = <const uint32_t*>layout_of(store.rows).strip.data
        cdef const int64_t[::1] starts = store.starts, order = store.order
        cdef Py_ssize_t j, k, n_dense = dense.shape[0]
        self.table = Scratch(order.shape[0] * sizeof(Column) // sizeof(double))
        self.columns = <Column*>self.table.data
        for j in range(n_dense):
            self.columns[order[j]] = Column(&dense[j, 0], scales[j], NULL, NULL, self.n_rows)
        for j in range(order.shape[0] - n_dense):
            k = starts[j]
            self.columns[order[n_dense + j]] = Column(
                NULL, scales[n_dense + j], values + k, rows + k, starts[j + 1] - k
            )
        return 0

    cdef void add_moments(self, Column x, Py_ssize_t j) noexcept nogil:
        """Set the sum of a column, and of its squares, under the weights that are in `pulls`."""
        cdef Py_ssize_t k = 0
        cdef vec sums = splat(0), squares = splat(0), part
        cdef double term
        while x.packed and k + LANES <= x.count:
            part = load(x.packed + k) * load(self.pulls + k)
            sums, squares = sums + part, squares + part * load(x.packed + k)
            k += LANES
        cdef double first = total(sums) * x.scale, second = total(squares) * x.scale * x.scale
        for k in range(k, x.count):
            term = entry(x, k) * self.pulls[k if x.packed else x.rows[k]]
            first, second = first + term, second + term * entry(x, k)
        self.means[j], self.diagonal[j] = first, second

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        cdef double own = self.gradient[j] + self.extra[j] * (self.w[j] - self.anchor[j])
        if self.width > 1:
            return own + self.coupled_product(j)
        cdef Column x = self.columns[j]
        self.cost += 20 + x.count * (0.4 if x.packed else 1.5)
        return own + x.scale * product_with(x, self.pulls) + self.shift * self.mass * self.means[j]

    cdef double coupled_product(self, Py_ssize_t j) noexcept nogil:
        cdef Column x = self.columns[j // self.width]
        cdef const double* pulls = self.pulls + j % self.width * self.n_rows
        cdef const double* shares = self.shares + j % self.width * self.n_rows
        cdef const double* common = self.common
        cdef Py_ssize_t i, k = 0
        cdef vec sums = splat(0)
        cdef double rest = 0
        self.cost += 20 + x.count * (0.8 if x.packed else 3)
        while x.packed and k + LANES <= x.count:
            sums += load(x.packed + k) * (load(pulls + k) - load(shares + k) * load(common + k))
            k += LANES
        for k in range(k, x.count):
            i = k if x.packed else x.rows[k]
            rest += entry(x, k) * (pulls[i] - shares[i] * common[i])
        return rest + x.scale * total(sums)

    cdef void move(self, Py_ssize_t j, double step) noexcept nogil:
        cdef Column x = self.columns[j // self.width]
        cdef const double* h = self.h + j % self.width * self.n_rows
        cdef double* pulls = self.pulls + j % self.width * self.n_rows
        cdef double* common = self.common
        cdef const float* following = self.next_loose(j)
        cdef bint is_coupled = self.width > 1, is_unweighted = self.is_unweighted
        cdef Py_ssize_t i, k = 0
        cdef vec change
        self.shift -= step * self.means[j]
        if not (x.packed or is_coupled):
            step *= x.scale
            for k in range(x.count):
                pulls[x.rows[k]] += step * x.values[k] * h[x.rows[k]]
            return
        while x.packed and k + LANES <= x.count:
            prefetch_far(following + k)
            change = load(x.packed + k) * (step * x.scale)
            if not is_unweighted:
                change *= load(h + k)
            store(pulls + k, load(pulls + k) + change)
            if is_coupled:
                store(common + k, load(common + k) + change)
            k += LANES
        for k in range(k, x.count):
            i = k if x.packed else x.rows[k]
            pulls[i] += step * entry(x, k) * h[i]
            if is_coupled:
                common[i] += step * entry(x, k) * h[i]

    cdef double move_block(self, Members block, const double* steps, const double* slopes) noexcept nogil:
        cdef const float* columns[FUSED]
        cdef double[FUSED] scaled
        cdef Py_ssize_t i = 0, k, j, n = self.n_rows
        cdef double bend = 0, shift = 0, last
        for k in range(block.size):
            j = block.members[k]
            if self.width > 1 or block.size > FUSED or not self.columns[j].packed:
                return Quadratic.move_block(self, block, steps, slopes)
            columns[k], scaled[k] = self.columns[j].packed, steps[k] * self.columns[j].scale
            bend += self.extra[j] * steps[k] ** 2
            shift -= steps[k] * self.means[j]
        cdef const float* following = self.next_loose(j)
        cdef const double* h = self.h
        cdef double* pulls = self.pulls
        cdef vec near, far, squares = splat(0)
        while i + 2 * LANES <= n:
            near = far = splat(0)
            for k in range(block.size):
                prefetch_far(following + k * n + i)
                near += load(columns[k] + i) * scaled[k]
                far += load(columns[k] + i + LANES) * scaled[k]
            squares += near * near * load(h + i) + far * far * load(h + i + LANES)
            store(pulls + i, load(pulls + i) + near * load(h + i))
            store(pulls + i + LANES, load(pulls + i + LANES) + far * load(h + i + LANES))
            i += 2 * LANES
        for i in range(i, n):
            last = 0
            for k in range(block.size):
                last += columns[k][i] * scaled[k]
            pulls[i] += last * h[i]
            bend += last * last * h[i]
        self.shift += shift
        return bend + total(squares) - self.mass * shift * shift

    cdef inline const float* next_loose(self, Py_ssize_t j) noexcept nogil:
        """The dense column that a sweep is likely to visit after coefficient j, or else j's own."""
        cdef Py_ssize_t later = j + self.width
        cdef const float* own = self.columns[j // self.width].packed
        while own and later < min(self.size, j + 32 * self.width):
            if not self.penalty.is_held(later, self.w[later]) and self.columns[later // self.width].packed:
                return self.columns[later // self.width].packed
            later += self.width
        return own

    def raise_diagonal(self, const double[::1] floor):
        """Make the curvature in each coefficient at least this."""
        cdef Py_ssize_t j
        for j in range(self.width, min(self.size, floor.shape[0])):
            self.extra[j] += max(floor[j] - self.diagonal[j], 0.0)
            self.diagonal[j] = max(floor[j], self.diagonal[j])

    def add_diagonal(self, values):
        add_scaled(self.extra, 1, numbers_of(values, self.size), self.size)
        add_scaled(self.diagonal, 1, numbers_of(values, self.size), self.size)

    def expand(self, theta, gradient):
        """Make the model that of a loss with this gradient at `theta`."""
        self.set_anchor(theta, gradient)
        self.cost, self.shift = 0, -self.gradient[0] / self.mass if self.mass else 0
        memset(self.pulls, 0, (self.width + 1) * self.n_rows * sizeof(double))

    def intercept_gain(self):
        return self.gradient[0] ** 2 / self.mass / 2 if self.mass else 0

    def improve(self, double negligible):
        """One cycle of sweeps; return the gain."""
        cdef double gained
        with nogil:
            gained = self.accelerated_sweeps(negligible)
        self.penalty.raise_failure()
        return gained

    def write_solution(self, out):
        cdef double* theta = <double*>numbers_of(out, self.size)
        memcpy(theta, self.w, self.size * sizeof(double))
        theta[0] += self.shift
