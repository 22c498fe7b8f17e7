# Block coordinate descent on a quadratic model of the loss plus a penalty (Tseng and Yun 2009). After each
# sweep comes Newton's step in the span of the last few steps (Narkiss and Zibulevsky 2005), which turns the
# sweeps into the preconditioner of something like conjugate gradients.
#
# Coefficients are flat, with `width` of them for the intercept and then for each column. A model keeps a
# state that is linear in them, right after them in memory, so steps combine without a pass over the data.
#
# Needs matrix/panels, matrix/storage, sgd/shuffle, simd/vectors.

include "coordinate/descent.pxi"
include "coordinate/penalties.pxi"

cdef enum:  # which coefficients a sweep visits
    HELD = 1  # at a kink or a bound
    LOOSE = 2

cdef enum:
    MEMORY = 4  # steps that a search combines
    MOST_RUNS = 2048  # that a sweep shuffles: beyond that, neighbours stay together for the caches' sake
    SEARCH_TRIES = 4  # each shorter, since kinks and bounds bend the way

cdef double DAMPING = 1e-12  # of the diagonal: a step along collinear columns is long, but finite
cdef double DEPENDENT = 1e-9  # of a step's curvature is left once the other steps explain it
cdef double UNSURE = 1e-20  # of the state's squared size: a step with less curvature has few true digits
cdef double OVERSHOOT = 1.5  # a block's step still descends while this is below 2: see `update_block`
cdef double NEGLIGIBLE = 1e-12  # of the gain that would end descent: one coefficient does not move for less
cdef double BLOCK_SLACK = 0.01  # of what a block may hide, since a run must leave far less than the goal
cdef double SWEPT_IMBALANCE = 0.01  # see `imbalance`: the most that small gains excuse
cdef double ROUNDED_MOVE = 1e-14  # of the linear predictors, over the sizes of their terms
cdef double QUICK_FALL = 0.3  # a sweep's gain over the last one's
cdef double DEAR_SEARCH = 1e6  # nanoseconds
cdef double PAUSE = 2e7  # nanoseconds of descent, after which Python can answer Ctrl-C


cdef class Quadratic:
    """g'd + d'Hd / 2 plus the penalty of w = anchor + d."""

    cdef Py_ssize_t size, width, first  # the loop visits the coefficients from `first`
    cdef Py_ssize_t length              # of w and the state together
    cdef PenaltyKernel penalty
    cdef Scratch vectors
    cdef double* diagonal
    cdef double* anchor
    cdef double* target
    cdef double* penalty_slopes
    cdef double* added      # the penalty's Hessian is diag(added), less v v' within each block
    cdef double* radial     # that v
    cdef double* w
    cdef double* state
    cdef double* steps      # the last few, of w and the state, and then room for three such vectors
    cdef double* inflation  # for each block, the multiple of the diagonal that stands for its Hessian
    cdef double* work       # three vectors, for one block at a time
    cdef int64_t* visited   # the coefficients of a sweep, and then the order of their runs
    cdef uint64_t seed      # of their order, or 0 to take them in turn
    cdef Py_ssize_t upcoming    # the coefficient after the one that a sweep is at
    cdef readonly double squared_terms  # of the linear predictors, before the last step
    cdef double imbalance       # the largest slope that the last step met, over the strength of its kink
    cdef double usual_imbalance
    cdef Py_ssize_t n_steps     # since `penalize`
    cdef double last_gain       # of a sweep
    cdef Py_ssize_t n_switched  # coefficients that the last sweep took to or from a kink or a bound
    cdef readonly double intercept_gain  # at the anchor, before any other coefficient moves
    cdef readonly double cost   # rough nanoseconds spent since `penalize`

    cdef allocate(self, PenaltyKernel penalty, Py_ssize_t state_size):
        cdef Py_ssize_t b, size = padded(penalty.size), length = size + padded(state_size)
        self.penalty, self.size, self.width, self.length = penalty, penalty.size, penalty.width, length
        self.vectors = Scratch(11 * size + (MEMORY + 4) * length + penalty.n_blocks)
        self.diagonal, self.anchor = self.vectors.data, self.vectors.data + size
        self.target, self.penalty_slopes = self.anchor + size, self.anchor + 2 * size
        self.added, self.radial = self.anchor + 3 * size, self.anchor + 4 * size
        self.work, self.w = self.radial + size, self.radial + 4 * size
        self.state, self.steps = self.w + size, self.w + length
        self.inflation = self.steps + (MEMORY + 3) * length
        self.usual_imbalance = SWEPT_IMBALANCE
        self.visited = <int64_t*>(self.inflation + penalty.n_blocks)
        for b in range(penalty.n_blocks):
            self.inflation[b] = 1

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        """The derivative of g'd + d'Hd / 2 in coefficient j."""
        return 0

    cdef void move(self, Py_ssize_t j, double step, double* state) noexcept nogil:
        """Add what a step in coefficient j does to the state."""

    cdef void write_slopes(self, double* out) noexcept nogil:
        """The vector whose product with a step d, and its state, is the derivative along d."""

    cdef void write_bends(self, const double* step, double* out) noexcept nogil:
        """The vector whose product with a step d, and its state, is d'H step."""

    cdef double move_block(self, Members block, const double* steps, const double* slopes) noexcept nogil:
        """`move` each member by its step d, from where they had these `slopes`; return d'Hd."""
        cdef Py_ssize_t k
        cdef double bend = 0
        for k in range(block.size):
            if steps[k]:
                self.move(block.members[k], steps[k], self.state)
        for k in range(block.size):
            if steps[k]:
                bend += steps[k] * (self.slope(block.members[k]) - slopes[k])
        return bend

    cdef void set_anchor(self, const double* theta, const double* gradient) noexcept nogil:
        self.last_gain = INFINITY
        memcpy(self.anchor, theta, self.size * sizeof(double))
        memcpy(self.w, theta, self.size * sizeof(double))

    cdef void copy_solution(self, double* out) noexcept nogil:
        """w, with the intercepts that follow it."""

    cdef bint improve(self, Descent run) noexcept nogil:
        """Take a step, `note` it, and say whether it is the last."""
        return True

    def expand(self, theta, gradient):
        """Make the model that of a loss with this gradient at `theta`."""
        self.set_anchor(numbers_of(theta, self.size), numbers_of(gradient, self.size))

    def penalize(self, double alpha, bint frozen):
        self.penalty.alpha, self.penalty.frozen = alpha, frozen
        self.restart()

    cdef void restart(self) noexcept nogil:
        self.n_steps, self.cost, self.last_gain = 0, 0, INFINITY

    def minimise(self, Descent run, checkpoint):
        """The minimum, as nearly as the `run` asks. `checkpoint` is called now and then."""
        cdef bint is_over
        while True:
            with nogil:
                is_over = self.descend(run, self.cost + PAUSE)
            self.penalty.raise_failure()
            if is_over:
                self.copy_solution(<double*>numbers_of(out := np.empty(self.size), self.size))
                return out
            checkpoint()

    cdef bint descend(self, Descent run, double pause) noexcept nogil:
        """Take steps until the cost reaches `pause`. Say whether the run is over."""
        cdef Py_ssize_t j
        while run.may_go_on(self.cost):
            if self.cost > pause:
                return False
            self.imbalance = self.squared_terms = 0
            for j in range(self.first, self.size):
                self.squared_terms += self.diagonal[j] * self.w[j] ** 2
            if self.improve(run):
                break
        return True

    cdef void note(self, Descent run, double gain) noexcept nogil:
        """A slope of a share of its kink's strength leaves a duality gap of that share of the penalty."""
        run.note(gain, self.imbalance * self.penalty.value(self.w) if self.imbalance else 0)

    cdef inline double gain(self, Py_ssize_t j, double slope, double new) noexcept nogil:
        """How much the objective would fall if coefficient j became `new`."""
        cdef double step = new - self.w[j]
        return -step * (slope + step * self.diagonal[j] / 2) - self.penalty.rise(j, self.w[j], new)

    cdef double sweep(self, double negligible, int visits) noexcept nogil:
        """Minimise over each coefficient or block in turn; return the gain."""
        cdef Py_ssize_t b, k, place, count
        cdef double gained = 0
        self.n_switched = 0
        for k in range(self.width):  # an output at a time keeps its rows in the cache
            count = self.list_visited(k, visits)
            for place in range(count):
                self.upcoming = self.visited[min(place + 1, count - 1)]
                gained += self.update(self.visited[place], negligible)
        for b in range(self.penalty.n_blocks):
            if visits & (HELD if self.penalty.is_zero(self.penalty.block(b), self.w) else LOOSE):
                self.upcoming = self.penalty.block(min(b + 1, self.penalty.n_blocks - 1)).members[0]
                gained += self.update_block(b)
        return gained

    cdef Py_ssize_t list_visited(self, Py_ssize_t output, int visits) noexcept nogil:
        """The coefficients of one output that lie outside the blocks; return their count."""
        cdef int64_t* order = self.visited + self.size
        cdef Py_ssize_t k, j, stop, count = 0, start = self.first + output
        cdef Py_ssize_t span = self.width * (1 + self.size // self.width // (MOST_RUNS if self.seed else 1))
        cdef Py_ssize_t n_runs = (self.size - start + span - 1) // span
        if self.seed:
            permute(order, n_runs, &self.seed)
        for k in range(n_runs):
            j = start + span * order[k]
            stop = min(j + span, self.size)
            while j < stop:
                self.visited[count] = j
                count += (self.penalty.block_of[j] < 0) & (visits & (HELD if self.is_held(j) else LOOSE) != 0)
                j += self.width
        return count

    cdef inline bint is_held(self, Py_ssize_t j) noexcept nogil:
        return self.penalty.is_held(j, self.w[j])

    cdef inline double update(self, Py_ssize_t j, double negligible) noexcept nogil:
        """Minimise over coefficient j; return the gain."""
        cdef double old = self.w[j], slope = self.slope(j)
        cdef double new = self.penalty.minimiser(j, self.diagonal[j], self.diagonal[j] * old - slope, old)
        self.cost += self.penalty.cost
        if new == old:
            return 0
        cdef double gain = self.gain(j, slope, new)
        cdef bint is_held = self.penalty.is_held(j, new)
        # Under a curved penalty, a coefficient too small to matter to the objective still has to balance.
        cdef bint is_unbalanced = self.penalty.power > 1 and fabs(new - old) > 1e-9 * fabs(new)
        cdef double pull = self.diagonal[j] * fabs(new - old), kink = self.penalty.kink(j)
        cdef bint is_rounding = pull * fabs(new - old) <= ROUNDED_MOVE**2 * self.squared_terms
        if pull > self.usual_imbalance * kink > 0 and not is_rounding:
            self.imbalance, is_unbalanced = max(self.imbalance, pull / kink), True
        if not (gain > negligible or is_held or is_unbalanced):
            return 0
        self.move(j, new - old, self.state)
        self.w[j] = new + 0.0  # never minus zero
        self.n_switched += is_held or new * old < 0 or self.penalty.is_held(j, old)
        return gain

    cdef double update_block(self, Py_ssize_t b) noexcept nogil:
        """A proximal gradient step in one block; return the gain.

        A multiple of the diagonal stands for the block's Hessian. If the step meets more curvature than
        that, it is undone and the multiple grows.
        """
        cdef Members block = self.penalty.block(b)
        cdef const double* slopes = self.slopes_of(block)
        cdef double* curvatures = self.work + block.size
        cdef double* pulls = self.work + 2 * block.size
        cdef double gained, assumed = 0, bend = 0, curvature, squared_move, squared_pull = 0
        cdef bint was_zero = self.penalty.is_zero(block, self.w)
        cdef Py_ssize_t k, j
        for k in range(block.size):
            j = block.members[k]
            curvature, self.target[j] = self.inflation[b] * self.diagonal[j], self.w[j]
            curvatures[k] = curvature + self.penalty.ridge(j) if curvature else 1
            pulls[k] = curvature * self.w[j] - slopes[k] if curvature else 0
        self.penalty.minimise_block(block, curvatures, pulls, self.target)
        for k in range(block.size):
            j = block.members[k]
            assumed += (squared_move := self.diagonal[j] * (self.target[j] - self.w[j]) ** 2)
            if squared_move > ROUNDED_MOVE**2 * self.squared_terms:
                squared_pull += self.diagonal[j] * squared_move / self.penalty.scales[j] ** 2
        # A norm curves, so a slope of a share of its strength hides only the square of that share.
        if (strength := self.penalty.alpha * self.penalty.factors[j]) > 0:
            squared_pull *= (self.inflation[b] / strength) ** 2
            self.imbalance = max(self.imbalance, BLOCK_SLACK * squared_pull)
        gained = self.jump_block(block, slopes, &bend)
        if assumed and min(bend / assumed, block.size) > OVERSHOOT * self.inflation[b]:
            self.inflation[b] = min(bend / assumed, block.size)  # any more would be rounding
            gained += self.jump_block(block, self.slopes_of(block), &bend)
            return gained + self.update_block(b)
        self.n_switched += block.size * (was_zero != self.penalty.is_zero(block, self.w))
        return gained

    cdef const double* slopes_of(self, Members block) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(block.size):
            self.work[k] = self.slope(block.members[k])
        return self.work

    cdef double jump_block(self, Members block, const double* slopes, double* bend) noexcept nogil:
        """Swap w and `target` in a block that has these `slopes`; return the gain, and set `bend` to d'Hd."""
        cdef double* steps = self.work + block.size
        cdef double gained = -self.penalty.block_rise(block, self.w, self.target)
        cdef Py_ssize_t k, j
        for k in range(block.size):
            j = block.members[k]
            steps[k] = self.target[j] - self.w[j]
            gained -= steps[k] * slopes[k] + self.penalty.rise(j, self.w[j], self.target[j])
            self.w[j], self.target[j] = self.target[j] + 0.0, self.w[j]
        bend[0] = 0 if all_equal(steps, block.size, 0) else self.move_block(block, steps, slopes)
        return gained - bend[0] / 2

    cdef double accelerated_sweep(self, double negligible, int visits) noexcept nogil:
        """A sweep, and a search along it and the steps before it; return the gain."""
        cdef double* step = self.steps + self.n_steps % MEMORY * self.length
        cdef Py_ssize_t i
        cdef double began = self.cost, search_cost = 40 * self.size + 5 * self.length
        memcpy(step, self.w, self.length * sizeof(double))
        cdef double gained = self.sweep(negligible, visits)
        for i in range(self.length):
            step[i] = self.w[i] - step[i]
        self.n_steps += 1
        # On columns of a few rows each, a search costs several sweeps, and those may do well enough alone.
        cdef bint is_dear = search_cost > max(self.cost - began, DEAR_SEARCH)
        cdef bint is_quick = gained < QUICK_FALL * self.last_gain
        self.last_gain = gained
        if gained > 0 and not (is_dear and is_quick):
            self.cost += search_cost
            gained += self.search_span(min(self.n_steps, <Py_ssize_t>MEMORY), step)
        return gained

    cdef double search_span(self, Py_ssize_t count, double* latest) noexcept nogil:
        """Go to the minimum in the span of the steps, which lengthens the `latest`; return the gain."""
        cdef double[MEMORY][MEMORY + 1] system  # the Hessian among the steps, beside minus the gradient
        cdef double* slopes = self.steps + MEMORY * self.length
        cdef double* bends = slopes + self.length
        cdef double* step = bends + self.length
        cdef Py_ssize_t a, b, j, _, length = self.length
        cdef double gained, share = 1, squared_size = 0
        self.differentiate_penalty()
        self.write_slopes(slopes)
        for j in range(self.first, self.size):
            if self.is_held(j):
                for a in range(count):
                    self.amend(self.steps + a * length, j, 0)
            elif self.diagonal[j]:
                squared_size += self.penalty_slopes[j] ** 2 / self.diagonal[j]
            squared_size += self.diagonal[j] * (self.w[j] - self.anchor[j]) ** 2
        for a in range(count):
            self.write_bends(self.steps + a * length, bends)
            self.add_penalty_bends(self.steps + a * length, bends)
            system[a][count] = -dot(slopes, self.steps + a * length, length)
            system[a][count] -= dot(self.penalty_slopes, self.steps + a * length, self.size)
            for b in range(a + 1):
                system[a][b] = system[b][a] = dot(bends, self.steps + b * length, length)
        solve_small(system, count, UNSURE * squared_size)
        for _ in range(SEARCH_TRIES):
            memset(step, 0, length * sizeof(double))
            for a in range(count):
                add_scaled(step, share * system[a][count], self.steps + a * length, length)
            for j in range(self.size):
                self.target[j] = self.penalty.within_piece(j, self.w[j], self.w[j] + step[j])
                if self.target[j] != self.w[j] + step[j]:
                    self.amend(step, j, self.target[j] - self.w[j])
            self.reconcile(step + (self.state - self.w))
            self.write_bends(step, bends)
            gained = -dot(slopes, step, length) - dot(bends, step, length) / 2
            gained -= self.penalty.total_rise(self.w, self.target)
            if 0 < gained < INFINITY:
                add_scaled(latest, 1, step, length)
                add_scaled(self.w, 1, step, length)
                memcpy(self.w, self.target, self.size * sizeof(double))
                return gained
            share *= 0.3
        return 0

    cdef void reconcile(self, double* state) noexcept nogil:
        """Find again any part of a step's state that follows from the rest."""

    cdef inline void amend(self, double* step, Py_ssize_t j, double value) noexcept nogil:
        """Set one entry of a step."""
        if step[j] != value:
            self.move(j, value - step[j], step + (self.state - self.w))
            step[j] = value

    cdef void differentiate_penalty(self) noexcept nogil:
        """Set `penalty_slopes`, `added` and `radial`."""
        cdef Py_ssize_t b, k, j
        cdef double ridge, norm, pull
        cdef Members block
        for j in range(self.first, self.size):
            ridge = self.penalty.ridge(j)
            self.penalty_slopes[j], self.added[j] = ridge * self.w[j], DAMPING * self.diagonal[j] + ridge
            if self.w[j] and self.penalty.block_of[j] < 0:
                self.penalty_slopes[j] += self.penalty.slope(j, self.w[j])
                self.added[j] += self.penalty.curvature(j, self.w[j])
        for b in range(self.penalty.n_blocks):
            block = self.penalty.block(b)
            norm = self.penalty.norm(block, self.w)
            pull = self.penalty.alpha * self.penalty.factors[block.members[0]] / norm if norm else 0
            norm = sqrt(pull) / norm if norm else 0
            for k in range(block.size):
                j = block.members[k]
                self.penalty_slopes[j] += pull * self.penalty.scales[j] ** 2 * self.w[j]
                self.added[j] += pull * self.penalty.scales[j] ** 2
                self.radial[j] = norm * self.penalty.scales[j] ** 2 * self.w[j]

    cdef void add_penalty_bends(self, const double* step, double* out) noexcept nogil:
        """Add the penalty's Hessian times a step."""
        cdef Py_ssize_t b, j, k
        cdef double along
        cdef Members block
        for j in range(self.size):
            out[j] += self.added[j] * step[j]
        for b in range(self.penalty.n_blocks):
            block, along = self.penalty.block(b), 0
            for k in range(block.size):
                along += self.radial[block.members[k]] * step[block.members[k]]
            for k in range(block.size):
                out[block.members[k]] -= along * self.radial[block.members[k]]


cdef void solve_small(double[MEMORY + 1]* system, Py_ssize_t count, double floor) noexcept nogil:
    """Gauss-Jordan elimination, which leaves the solution in column `count`. A dependent row gets zero."""
    cdef double[MEMORY] floors
    cdef Py_ssize_t a, b
    cdef double inverse
    for a in range(count):
        floors[a] = DEPENDENT * fabs(system[a][a]) + floor
    for a in range(count):
        inverse = 1 / system[a][a] if system[a][a] > floors[a] else 0
        for b in range(count + 1):
            system[a][b] *= inverse
        for b in range(count):
            if b != a:
                add_scaled(system[b], -system[b][a], &system[a][0], count + 1)
