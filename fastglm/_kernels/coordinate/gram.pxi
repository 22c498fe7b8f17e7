# The quadratic model as a Gram matrix. Sweeps find which coefficients are held at a kink or a bound; on that
# face the objective is smooth, and a Cholesky factor that follows the face gives Newton's step.
#
# Needs coordinate/coordinates, coordinate/descent, coordinate/faces, coordinate/penalties, matrix/panels,
# matrix/storage, simd/vectors.

cdef double GRAM_ROUNDING = 1e-15  # of an entry, over the lengths of its two columns
cdef double WEAK_PIVOT = 1e-10  # of its column's squared length
cdef double SINGLE_ROUNDING = 1e-7, WEAK_SINGLE_PIVOT = 1e-3  # the same two, for products in float32
cdef double SOLVED_IMBALANCE = 1e-6  # which only a valley leaves after a solve on the face
cdef double DAMPED = 0.01  # the share of a step's curvature that damping may add

cdef enum:
    JOINING = 96  # members that one triangular solve adds
    CYCLE = 5  # sweeps over blocks
    # Of a step under a curved penalty. A high power has no curvature near 0 to warn of its wall.
    CONVEX_TRIES = 40, CONCAVE_TRIES = 6
    SMALL_FACE = 64  # members, whose factor costs no more than a cycle of sweeps

cdef double ARMIJO = 0.1, STEP_CUT = 0.4  # of the decrement, which a step must gain; of one that fails
cdef double SLOW_CYCLE = 0.03  # the gain of a cycle of sweeps over that of the last, which calls for a factor


@cython.final
cdef class GramModel(Quadratic):
    """H in full. It is overwritten: the intercepts are eliminated, so that they follow every move."""

    cdef double[:, ::1] gram
    cdef double* H
    cdef Face face
    cdef Scratch memory
    cdef double* inverse_pivots  # of the intercepts; zero for one that does not move
    cdef double* gradient        # the state
    cdef double* first_gradient  # at the anchor
    cdef double* lengths         # of the columns
    cdef double* residual
    cdef double* step
    cdef double factored_alpha   # or 0 if there is no ridge, so that alpha does not change the factor
    cdef double rounding         # of H, as the share of each squared length that the factor adds
    cdef public bint is_single   # whether H is a sum of products in float32
    cdef public bint is_on_path  # whether it starts with nearly the right face, though it has no factor yet
    cdef double settled_alpha    # of the last step on a face
    cdef double last_gain        # of a cycle of sweeps over blocks
    cdef bint is_damped          # whether damping held back the last step on a face
    cdef bint has_ridge, settled, unfinished

    def __init__(self, double[:, ::1] H, bint fit_intercept, PenaltyKernel penalty):
        self.allocate(penalty, penalty.size)
        cdef Py_ssize_t size = self.size, width = self.width
        self.has_ridge = not all_equal(penalty.ridges, size, 0)
        self.gram, self.H, self.first = H, <double*>numbers_of(H, size * size), width
        self.face = Face(size)
        if not penalty.n_blocks:
            self.usual_imbalance = SOLVED_IMBALANCE
        self.memory, self.gradient = Scratch(width + 4 * self.face.capacity), self.state
        self.inverse_pivots, self.residual = self.memory.data, self.memory.data + width
        self.step, self.lengths = self.residual + self.face.capacity, self.residual + 2 * self.face.capacity
        self.first_gradient = self.lengths + self.face.capacity
        with nogil:
            self.take_hessian(fit_intercept)

    cdef void take_hessian(self, bint fit_intercept) noexcept nogil:
        """Begin anew with what H now holds."""
        cdef Py_ssize_t j, k, size = self.size
        cdef double* row
        self.face.clear()
        self.is_damped, self.rounding = False, 4 * GRAM_ROUNDING
        for j in range(size):
            self.diagonal[j] = 1e-13 * self.gram[j, j]  # what rounding leaves of a constant column
            self.lengths[j] = sqrt(max(self.gram[j, j], 0.0))
        for k in range(self.width):
            row, self.inverse_pivots[k] = self.H + k * size, 0
            if fit_intercept and row[k] > 100 * self.diagonal[k]:
                self.inverse_pivots[k] = 1 / row[k]
                for j in range(k + 1, size):
                    add_scaled(self.H + j * size + k + 1, -row[j] / row[k], row + k + 1, size - k - 1)
        for j in range(self.width, size):
            if self.gram[j, j] > self.diagonal[j]:
                self.diagonal[j] = self.gram[j, j]
            elif self.penalty.factors[j]:  # one heavy row may hide its spread, and its slope is still true
                self.gram[j, j] = self.diagonal[j]
            else:
                self.diagonal[j] = 0

    cdef double slope(self, Py_ssize_t j) noexcept nogil:
        return self.gradient[j] if self.diagonal[j] else 0

    cdef void move(self, Py_ssize_t j, double step, double* state) noexcept nogil:
        cdef Py_ssize_t first = self.first
        self.cost += 20 + 0.3 * self.size
        add_scaled(state + first, step, self.H + j * self.size + first, self.size - first)

    cdef void write_slopes(self, double* out) noexcept nogil:
        self.write_bends(self.w, out)

    cdef void write_bends(self, const double* step, double* out) noexcept nogil:
        memcpy(out, step + (self.state - self.w), self.size * sizeof(double))

    cdef void set_anchor(self, const double* theta, const double* gradient) noexcept nogil:
        cdef Py_ssize_t k, size = self.size
        Quadratic.set_anchor(self, theta, gradient)
        memcpy(self.gradient, gradient, size * sizeof(double))
        self.intercept_gain = 0
        for k in range(self.width):
            step = -self.gradient[k] * self.inverse_pivots[k]
            self.intercept_gain -= step * self.gradient[k] / 2
            add_scaled(self.gradient + k + 1, step, self.H + k * size + k + 1, size - k - 1)
        memcpy(self.first_gradient, self.gradient, size * sizeof(double))

    cdef void restart(self) noexcept nogil:
        Quadratic.restart(self)
        self.last_gain = INFINITY
        self.settled = self.unfinished = False

    def raise_diagonal(self, const double[::1] floor):
        """Make the curvature in each coefficient at least this. Call it before any descent."""
        cdef Py_ssize_t j
        for j in range(self.width, min(self.size, floor.shape[0])):
            if floor[j] > self.diagonal[j]:
                self.H[j * self.size + j] = self.diagonal[j] = floor[j]

    @property
    def lacks_rank(self):
        return self.has_valley()

    cdef bint has_valley(self) noexcept nogil:
        """Whether the loose columns so nearly depend on each other that H may have lost a direction."""
        cdef Py_ssize_t j, slot
        cdef double weak = WEAK_SINGLE_PIVOT if self.is_single else WEAK_PIVOT
        for j in range(self.first, self.size):
            if (slot := self.face.slots[j]) >= 0:
                if weak * (self.lengths[j] * self.face.inverse_pivots[slot]) ** 2 > 1:
                    return True
            elif self.lengths[j] and not (self.diagonal[j] or self.is_held(j)):  # it is nearly constant
                return True
        return self.is_damped

    def assess(self):
        """The model's rise from the anchor, the penalty, and a bound on the rounding in that rise."""
        return self.rise(), self.penalty.value(self.w), self.rise_rounding()

    cdef double rise(self) noexcept nogil:
        cdef double rise = -self.intercept_gain
        cdef Py_ssize_t j
        for j in range(self.first, self.size):
            rise += (self.w[j] - self.anchor[j]) * (self.first_gradient[j] + self.gradient[j]) / 2
        return rise

    cdef double rise_rounding(self) noexcept nogil:
        cdef double length = 0
        cdef Py_ssize_t j
        for j in range(self.first, self.size):
            length += fabs(self.w[j] - self.anchor[j]) * self.lengths[j]
        return (SINGLE_ROUNDING if self.is_single else GRAM_ROUNDING) * length * length

    def follow(self, const double[::1] alphas, Descent run, double loss, double share):
        """The minimum and the cycles at each alpha in turn, of an exact model with this `loss` at its anchor.

        It ends for a pause, or before a fit that may leave over a `share` of the objective.
        """
        thetas, counts = np.empty((alphas.shape[0], self.size)), np.empty(alphas.shape[0], np.int64)
        cdef double* theta = vector_of(thetas).data
        cdef int64_t* count = <int64_t*>vector_of(counts).data
        cdef Py_ssize_t k = 0
        cdef double spent = 0, value
        with nogil:
            while k < alphas.shape[0] and spent < PAUSE:
                self.penalty.alpha = alphas[k]
                self.restart()
                run.begin(run.enough)
                self.descend(run, PAUSE)
                value = loss + self.rise() + self.penalty.value(self.w)
                if not (run.is_within(1) and run.left + self.rise_rounding() <= share * value):
                    break
                self.copy_solution(theta + k * self.size)
                count[k], spent, k = run.n_steps, spent + self.cost, k + 1
        self.penalty.raise_failure()
        return thetas[:k], counts[:k]

    def write_gradient(self, out):
        """That of the model at the solution, where the intercepts' is zero."""
        cdef double* gradient = <double*>numbers_of(out, self.size)
        cdef Py_ssize_t j
        for j in range(self.size):
            gradient[j] = self.slope(j) if j >= self.first else 0

    cdef bint improve(self, Descent run) noexcept nogil:
        """One cycle of sweeps, and as a rule a solve on the face that they find."""
        cdef double negligible = NEGLIGIBLE * run.enough
        self.note(run, self.cycle_of_blocks(negligible) if self.penalty.n_blocks else self.cycle(negligible))
        return not run.left or (run.n_steps > 1 and run.is_within(1))

    cdef double cycle(self, double negligible) noexcept nogil:
        """Sweep until few coefficients come or go, then solve for those that are loose."""
        cdef bint is_linear = self.penalty.is_convex and not self.penalty.is_curved
        cdef double predicted = 0, gained = 0
        cdef bint is_far
        cdef int _
        # Most slopes fall with alpha. Until the face has followed it, far too many coefficients would enter.
        if is_linear and (self.face.count or self.is_on_path) and self.settled_alpha != self.penalty.alpha:
            predicted = self.settle()
        if not self.unfinished:
            # Where only a few coefficients come in, solving for the rest is cheaper than sweeping them.
            if is_linear:
                gained += self.sweep(negligible, HELD)
            is_far = self.n_switched > 4 + self.face.count // 12 or not self.face.count
            if not is_linear or is_far or (self.settled and not gained):
                for _ in range(10 + self.size // 50):
                    gained += self.sweep(negligible, HELD | LOOSE)
                    if self.n_switched <= 2:
                        break
        if gained > 0 or not self.settled or self.has_valley():  # no sweep sees along a valley
            gained += self.settle()
        return predicted + gained

    cdef double cycle_of_blocks(self, double negligible) noexcept nogil:
        """A norm's curvature changes at every step, so no factor lasts. Make one only if sweeps are slow."""
        cdef double gained = 0
        cdef Py_ssize_t j, n_loose = 0
        for j in range(CYCLE):
            gained += self.accelerated_sweep(negligible, LOOSE if j else HELD | LOOSE)
        cdef bint is_slow = gained > SLOW_CYCLE * self.last_gain
        for j in range(self.first, self.size):
            n_loose += self.belongs(j)
        self.last_gain = gained
        return gained + self.settle() if is_slow or n_loose <= SMALL_FACE else gained

    cdef inline bint belongs(self, Py_ssize_t j) noexcept nogil:
        return self.diagonal[j] > 0 and not self.penalty.is_held(j, self.w[j])

    cdef bint follow_face(self) noexcept nogil:
        """Make the factor that of the loose coefficients, by updates or afresh. Say whether it exists."""
        cdef Py_ssize_t j, first, n_joining = 0, n_leaving = 0, count = self.face.count
        cdef Hessian hessian = Hessian(self.H, self.size, self.added, self.radial, self.penalty.block_of)
        cdef double alpha = self.penalty.alpha if self.has_ridge else 0
        self.differentiate_penalty()
        for j in range(self.first, self.size):
            self.added[j] += self.rounding * self.lengths[j] ** 2
            n_joining += self.face.slots[j] < 0 and self.belongs(j)
            n_leaving += self.face.slots[j] >= 0 and not self.belongs(j)
        if (
            self.penalty.is_curved or alpha != self.factored_alpha or n_leaving > 8 + count // 16
            or self.face.used + n_joining > self.face.capacity or self.face.used > count * 9 // 8 + 16
        ):
            self.face.clear()
            self.factored_alpha = alpha
        for j in range(self.first, self.size):
            if self.face.slots[j] >= 0 and not self.belongs(j):
                self.face.remove(self.face.slots[j])
        first = self.face.used
        for j in range(self.first, self.size):
            if self.face.slots[j] < 0 and self.belongs(j):
                self.face.enlist(j)
            if self.face.used - first >= (JOINING if j + 1 < self.size else 1):
                if not self.face.extend(first, hessian):
                    return False
                self.cost += (0.2 + 0.015 * (self.face.used - first)) * self.face.used ** 2
                first = self.face.used
        return True

    cdef double settle(self) noexcept nogil:
        """Step towards the minimum on the face, dropping each coefficient that meets a kink or a bound."""
        self.settled_alpha = self.penalty.alpha
        while not self.follow_face():
            self.face.clear()
            self.rounding *= 10
            if self.rounding > 1:
                return 0
        cdef Py_ssize_t a, j, blocking = -1, n_dropped, n = self.face.used
        cdef const int64_t* members = self.face.members
        cdef double length, new, stop, end = 0, decrement = 0
        memcpy(self.target, self.w, self.size * sizeof(double))
        for a in range(n):
            j = members[a]
            self.residual[a] = -self.gradient[j] - self.penalty_slopes[j] if j >= 0 else 0
        for n_dropped in range(8 + 2**27 // (n * n + 1)):  # then return, so that Ctrl-C is heard
            memcpy(self.step, self.residual, n * sizeof(double))
            self.face.solve(self.step)
            self.cost += 0.4 * n * n
            if not n_dropped:
                decrement = dot(self.step, self.residual, n)
                self.is_damped = self.damping_along(self.step) > DAMPED * decrement
            length, blocking = 1, -1
            for a in range(n):
                j = members[a]
                if j >= 0:
                    new = self.target[j] + length * self.step[a]
                    stop = self.penalty.within_piece(j, self.w[j], new)
                    if fabs(stop - new) > 0:
                        length, blocking, end = max((stop - self.target[j]) / self.step[a], 0.0), a, stop
            for a in range(n):
                if members[a] >= 0:
                    self.target[members[a]] += length * self.step[a]
                self.residual[a] *= 1 - length
            if blocking < 0:
                break
            self.target[members[blocking]] = end
            self.face.remove(blocking)
        for j in range(self.first, self.size):  # rounding may have broken a tie
            self.target[j] = self.penalty.within_piece(j, self.w[j], self.target[j])
        self.settled, self.unfinished = blocking < 0, blocking >= 0
        if not self.penalty.is_curved:
            return self.try_target(1, 0)
        if not self.penalty.is_convex:
            return self.try_target(CONCAVE_TRIES, 0)
        # Under a power of 1.5, Newton's step towards zero goes from w to -w, and gains nothing.
        return self.try_target(CONVEX_TRIES, 0 if n_dropped or self.penalty.n_blocks else ARMIJO * decrement)

    cdef double damping_along(self, const double* step) noexcept nogil:
        """For a step by slot of the face."""
        cdef Py_ssize_t a, j
        cdef double bend = 0
        for a in range(self.face.used):
            if (j := self.face.members[a]) >= 0:
                bend += (DAMPING * self.diagonal[j] + self.rounding * self.lengths[j] ** 2) * step[a] ** 2
        return bend

    cdef double jump(self) noexcept nogil:
        """Go to `target`; return the gain."""
        cdef Py_ssize_t b, j
        cdef double gained = 0, bend = 0
        cdef Members block
        for b in range(self.penalty.n_blocks):
            block = self.penalty.block(b)
            if self.penalty.norm(block, self.w) or self.penalty.norm(block, self.target):
                gained += self.jump_block(block, self.slopes_of(block), &bend)
        for j in range(self.first, self.size):
            if self.target[j] != self.w[j] and self.penalty.block_of[j] < 0:
                gained += self.gain(j, self.slope(j), self.target[j])
                self.move(j, self.target[j] - self.w[j], self.state)
                self.w[j] = self.target[j]
        return gained

    cdef double try_target(self, int n_tries, double least) noexcept nogil:
        """Go to `target` if that gains the `least`, or else ever less of the way, for less."""
        cdef Py_ssize_t j, _
        cdef double* before = self.steps + (MEMORY + 2) * self.length  # going back would round the gradient
        cdef double gained
        memcpy(before, self.w, self.length * sizeof(double))
        for _ in range(n_tries):
            if (gained := self.jump()) >= least:
                return gained
            least *= STEP_CUT
            for j in range(self.size):
                self.target[j] = before[j] + STEP_CUT * (self.w[j] - before[j])
            memcpy(self.w, before, self.length * sizeof(double))
        return 0

    cdef void copy_solution(self, double* out) noexcept nogil:
        cdef Py_ssize_t j, k, size = self.size
        cdef double pull
        memcpy(out, self.w, size * sizeof(double))
        for j in range(size):
            self.target[j] = self.w[j] - self.anchor[j]
        for k in range(self.width - 1, -1, -1):
            pull = self.gradient[k] + dot(self.H + k * size + k + 1, self.target + k + 1, size - k - 1)
            self.target[k] = -pull * self.inverse_pivots[k]
            out[k] += self.target[k]
