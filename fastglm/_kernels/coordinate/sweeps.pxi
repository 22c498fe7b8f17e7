# The quadratic model as the columns themselves: sweeps of coordinate descent.
#
# Needs coordinate/coordinates, coordinate/packed, coordinate/penalties, matrix/panels, matrix/storage,
# simd/vectors.

cdef enum:
    HEAD = 64  # non-zeros of the next column to ask for, until the hardware follows it
    CACHED_ROWS = 1 << 18  # beyond which the numbers of a column's rows are asked for ahead
    HELD_PERIOD = 10  # sweeps, of which one visits the coefficients that are held at a kink or a bound
    NEARLY = 3  # times what descent may leave: from here on, every sweep visits them

cdef double CANCELLED = 1e-12  # of a sum of squares: the least that centring is taken to leave


cdef inline double inverse_of(double h) noexcept nogil:
    return 1 / h if h > 1e-300 else 0


@cython.final
cdef class ColumnModel(Quadratic):
    """H = X' diag(h) X, never formed: for working sets that are too large for a Gram matrix.

    `store` is a `PackedColumns`, whose dense columns end in zeros up to a whole vector, and
    `h` has a row for each output. For softmax it holds the weighted
    probabilities, and a row's Hessian is diag(h) - h h' / sum(h). With one output, the intercept follows
    every move, which centres each column on its mean under h.
    """

    cdef Py_ssize_t n_rows
    cdef Scratch table, memory
    cdef Column* columns
    cdef const float* dense_end
    cdef object store
    cdef double* h
    cdef bint is_unweighted
    cdef double* pulls   # the state: h times the change in each output's linear predictor
    cdef double* common  # and for softmax, their sum over the classes
    cdef double* shift   # and the change in an intercept that follows, which is not in `pulls`
    cdef double* metric  # d'Hd is the sum of these times the squares of d's state
    cdef double* gradient
    cdef double* shares  # for softmax, h over its sum in each row
    cdef double* extra   # on the diagonal; `metric` follows it, as the state follows w
    cdef double* means   # of the columns under h, where the intercept follows
    cdef double mass     # the sum of h, where the intercept follows

    def __init__(self, store, const double[:, ::1] h, PenaltyKernel penalty):
        cdef Py_ssize_t i, j, k, n = h.shape[1], width = h.shape[0]
        cdef Py_ssize_t n_pulls = (width + (width > 1)) * n
        cdef double square
        self.allocate(penalty, n_pulls + 1)
        if width != self.width or len(store.order) * width != self.size:
            raise ValueError("the penalty is that of another model")
        self.n_rows, self.store, self.is_unweighted = n, store, width == 1 and all_equal(&h[0, 0], n, 1)
        self.pulls, self.common, self.shift = self.state, self.state + width * n, self.state + n_pulls
        self.memory = Scratch(self.length + 2 * width * n + LANES + 2 * self.size)
        self.extra, self.metric = self.memory.data, self.memory.data + (self.state - self.w)
        self.h = self.extra + self.length
        self.shares, self.means = self.h + width * n + LANES, self.h + 2 * width * n + LANES
        self.gradient = self.means + self.size
        memcpy(self.h, &h[0, 0], width * n * sizeof(double))
        self.find_columns(store)
        self.seed = len(store.values) > 0  # correlated sparse columns take far more sweeps in a fixed order
        with nogil:
            if width > 1:
                for k in range(width):
                    add_scaled(self.common, 1, self.h + k * n, n)
                for i in range(n):
                    self.metric[width * n + i] = -inverse_of(self.common[i])
            for k in range(width):
                for i in range(n):
                    self.metric[k * n + i] = inverse_of(h[k, i])
                    self.shares[k * n + i] = -h[k, i] * self.metric[width * n + i] if width > 1 else 0
                    self.pulls[i] = h[k, i] * max(1 - self.shares[k * n + i], 1e-12)
                for j in range(self.size // width):
                    self.add_moments(self.columns[j], j * width + k)
            if width == 1 and self.diagonal[0] > 0:
                self.mass, self.first, self.metric[n] = self.diagonal[0], 1, -self.diagonal[0]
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
        self.dense_end = &dense[0, 0] + n_dense * dense.shape[1]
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
        cdef Py_ssize_t half, k = 0
        cdef vec[2] sums = [splat(0), splat(0)]  # two of each hide the latency of an addition
        cdef vec[2] squares = [splat(0), splat(0)]
        cdef vec part
        cdef double term
        while x.packed and k + 2 * LANES <= x.count:
            for half in range(2):
                part = load(x.packed + k) * load(self.pulls + k)
                sums[half] += part
                squares[half] += part * load(x.packed + k)
                k += LANES
        cdef double first = total(sums[0] + sums[1]) * x.scale
        cdef double second = total(squares[0] + squares[1]) * x.scale * x.scale
        for k in range(k, x.count):
            term = entry(x, k) * self.pulls[k if x.packed else x.rows[k]]
            first, second = first + term, second + term * entry(x, k)
        self.means[j], self.diagonal[j] = first, second

    cdef inline Column* column_of(self, Py_ssize_t j) noexcept nogil:
        return self.columns + (j if self.width == 1 else j // self.width)

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        cdef Column* later = self.column_of(self.upcoming)
        cdef Py_ssize_t k, first = j % self.width * self.n_rows if self.width > 1 else 0
        if not later.packed:
            fetch(later.values, min(later.count, <Py_ssize_t>HEAD) * sizeof(float))
            fetch(later.rows, min(later.count, <Py_ssize_t>HEAD) * sizeof(uint32_t))
            for k in range(min(later.count, <Py_ssize_t>HEAD) if self.n_rows > CACHED_ROWS else 0):
                prefetch(self.pulls + first + later.rows[k])
                prefetch(self.h + first + later.rows[k])
        if self.width > 1:
            return self.gradient[j] + self.extra[j] * (self.w[j] - self.anchor[j]) + self.coupled_product(j)
        return self.slope_from(j, product_with(self.columns[j], self.pulls))

    cdef inline double slope_from(self, Py_ssize_t j, double product) noexcept nogil:
        """With one output, from the product of the stored column and `pulls`."""
        cdef double own = self.gradient[j] + self.extra[j] * (self.w[j] - self.anchor[j])
        cdef Column x = self.columns[j]
        self.cost += 20 + x.count * (0.4 if x.packed else 1.5)
        return own + x.scale * product + self.shift[0] * self.mass * self.means[j]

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

    cdef void move(self, Py_ssize_t j, double step, double* state) noexcept nogil:
        cdef Column x = self.column_of(j)[0]
        cdef const double* h = self.h + j % self.width * self.n_rows
        cdef double* pulls = state + j % self.width * self.n_rows
        cdef double* common = state + self.width * self.n_rows
        cdef const float* following = self.column_of(self.upcoming).packed or x.packed
        cdef bint is_coupled = self.width > 1, is_unweighted = self.is_unweighted
        cdef Py_ssize_t i, k = 0
        cdef vec change
        state[self.shift - self.state] -= step * self.means[j]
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

    cdef void reconcile(self, double* state) noexcept nogil:
        """Combined steps magnify rounding, and a sum that has drifted makes the model indefinite."""
        cdef Py_ssize_t k, n = self.n_rows
        if self.mass:
            state[n] = -sum_of(state, n) / self.mass
        if self.width > 1:
            memcpy(state + self.width * n, state, n * sizeof(double))
            for k in range(1, self.width):
                add_scaled(state + self.width * n, 1, state + k * n, n)

    cdef void write_slopes(self, double* out) noexcept nogil:
        cdef Py_ssize_t j
        self.write_bends(self.w, out)
        for j in range(self.size):
            out[j] = self.gradient[j] + self.extra[j] * (self.w[j] - self.anchor[j])

    cdef void write_bends(self, const double* step, double* out) noexcept nogil:
        cdef const double* weights = self.extra
        cdef Py_ssize_t i
        for i in range(self.length):
            out[i] = weights[i] * step[i]

    cdef inline bint fill(self, Tile* tile, Members block) noexcept nogil:
        """Say whether the block makes a tile."""
        cdef Py_ssize_t k
        if self.width > 1 or block.size > FUSED:
            return False
        cdef const float* later = self.columns[self.upcoming].packed
        tile.count, tile.n_rows = block.size, self.n_rows
        tile.ahead = Lookahead(<const char*>later, <const char*>(self.dense_end if later else later))
        for k in range(block.size):
            tile.columns[k] = self.columns[block.members[k]].packed
            if not tile.columns[k]:
                return False
        return True

    cdef const double* slopes_of(self, Members block) noexcept nogil:
        cdef Py_ssize_t k
        cdef Tile tile
        if not self.fill(&tile, block):
            return Quadratic.slopes_of(self, block)
        pass_over_tile(&tile, self.pulls, NULL)
        for k in range(block.size):
            self.work[k] = self.slope_from(block.members[k], tile.numbers[k])
        return self.work

    cdef double move_block(self, Members block, const double* steps, const double* slopes) noexcept nogil:
        cdef Py_ssize_t j, k
        cdef double bend = 0, shift = 0
        cdef Tile tile
        if not self.fill(&tile, block):
            return Quadratic.move_block(self, block, steps, slopes)
        for k in range(block.size):
            j = block.members[k]
            tile.numbers[k] = steps[k] * self.columns[j].scale
            bend += self.extra[j] * steps[k] ** 2
            shift -= steps[k] * self.means[j]
        bend += pass_over_tile(&tile, self.pulls, self.h)
        self.shift[0] += shift
        return bend - self.mass * shift * shift

    def raise_diagonal(self, const double[::1] floor):
        """Make the curvature in each coefficient at least this."""
        cdef Py_ssize_t j
        for j in range(self.width, min(self.size, floor.shape[0])):
            self.extra[j] += max(floor[j] - self.diagonal[j], 0.0)
            self.diagonal[j] = max(floor[j], self.diagonal[j])

    def add_diagonal(self, values):
        add_scaled(self.extra, 1, numbers_of(values, self.size), self.size)
        add_scaled(self.diagonal, 1, numbers_of(values, self.size), self.size)

    cdef void set_anchor(self, const double* theta, const double* gradient) noexcept nogil:
        Quadratic.set_anchor(self, theta, gradient)
        memcpy(self.gradient, gradient, self.size * sizeof(double))
        memset(self.state, 0, (self.shift - self.state) * sizeof(double))
        self.shift[0] = -self.gradient[0] / self.mass if self.mass else 0
        self.intercept_gain = -self.shift[0] * self.gradient[0] / 2

    cdef bint improve(self, Descent run) noexcept nogil:
        """One sweep over the loose coefficients, or over all."""
        cdef bint visits_held = run.n_steps % HELD_PERIOD == 0 or run.is_within(NEARLY)
        cdef Py_ssize_t column
        self.note(run, self.accelerated_sweep(NEGLIGIBLE * run.enough, LOOSE | HELD * visits_held))
        if not (visits_held and run.is_within(1)):
            return False
        if self.width > 2 and self.penalty.is_convex and run.model_error() <= run.enough:
            for column in range(1, self.size // self.width):
                run.gained += self.shift_classes(column, run.enough)
        return True

    cdef double shift_classes(self, Py_ssize_t column, double least_gain) noexcept nogil:
        """Move a column's loose coefficients together, against the classes that are held; return the gain.

        Where those classes are rare among the column's rows, this is a valley that single moves cannot see.
        """
        cdef Py_ssize_t j, k, n_loose = 0, first = column * self.width
        cdef double mean, slope = 0, tilt = 0, added = 0, step, gain
        for j in range(first, first + self.width):
            n_loose += self.is_loose(j)
        if not 1 < n_loose < self.width:
            return 0
        cdef double bend = self.joint_bend(column, &mean)
        for k in range(self.width):
            if self.is_loose(j := first + k):
                slope += self.slope(j) - (mean * self.slope(k) if mean else 0)
                bend += self.extra[j] + DAMPING * self.diagonal[j]
                tilt += self.penalty.slope(j, self.w[j]) + self.penalty.ridge(j) * self.w[j]
                added += self.penalty.curvature(j, self.w[j]) + self.penalty.ridge(j)
        step = -(slope + tilt) * inverse_of(bend + added)
        for j in range(first, first + self.width):
            if self.is_loose(j):
                step = self.penalty.within_piece(j, self.w[j], self.w[j] + step) - self.w[j]
        gain = -step * (slope + step * bend / 2)
        for j in range(first, first + self.width):
            gain -= self.penalty.rise(j, self.w[j], self.w[j] + step) if self.is_loose(j) else 0
        if not gain > least_gain:
            return 0
        for k in range(self.width):
            if self.is_loose(j := first + k):
                self.move(j, step, self.state)
                self.w[j] = self.penalty.clip(j, self.w[j] + step)
                if mean:
                    self.move(k, -mean * step, self.state)
                    self.w[k] -= mean * step
        return gain

    cdef inline bint is_loose(self, Py_ssize_t j) noexcept nogil:
        return self.penalty.block_of[j] < 0 and not self.is_held(j)

    cdef double joint_bend(self, Py_ssize_t column, double* mean) noexcept nogil:
        """The loss's curvature along that move. The intercepts follow a dense column, by its `mean`."""
        cdef Column x = self.columns[column]
        cdef Py_ssize_t i, k, place
        cdef double loose, held, curvature, mass = 0, first = 0, second = 0
        for place in range(x.count):
            i, loose, held = place if x.packed else x.rows[place], 0, 0
            for k in range(self.width):
                if self.is_loose(column * self.width + k):
                    loose += self.h[k * self.n_rows + i]
                else:
                    held += self.shares[k * self.n_rows + i]
            curvature = loose * held  # p (1 - p), for the chance p of the loose classes
            mass, first = mass + curvature, first + curvature * entry(x, place)
            second += curvature * entry(x, place) ** 2
        self.cost += 3 * x.count * self.width
        mean[0] = first * inverse_of(mass) if x.packed and self.diagonal[0] > 0 else 0
        return max(second - mean[0] * first, 0.0)

    cdef void copy_solution(self, double* out) noexcept nogil:
        memcpy(out, self.w, self.size * sizeof(double))
        out[0] += self.shift[0]
