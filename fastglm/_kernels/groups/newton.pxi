# Newton's method on each of many small groups of rows: see `solvers/groups.py`.
#
# Needs glm/losses, glm/sums, groups/rows, linalg/cholesky, matrix/panels, matrix/storage, simd/vectors.

from libc.math cimport fabs, log, log1p, sqrt

cpdef enum:  # how a group's fit ended
    UNSETTLED, CONVERGED, SEPARATED

cdef enum:
    MOST_HALVINGS = 30

cdef double SUSPECT_PIVOT = 1e-10  # of its diagonal: that column is then checked on the rows
cdef double UNEXPLAINED = 1e-13  # the share of a dependent column's length that rounding may leave
cdef double UNDERFLOWED = 1e-100  # of a column's first curvature
cdef double NEARLY_CONSTANT = 1e-10  # a column's spread over its centre
# A logistic Newton step that moves no predictor further than this lowers the objective (Bach 2010). If that
# falls by a small share too, its new value is not needed.
cdef double SURE_MOVE = 1.75, SMALL_FALL = 0.05
cdef double HELD_STILL = 1e-9  # a row's move over the largest, in a direction that separates others


cdef struct GroupRule:
    double tol, last_step, many_rows, kept_curvature, safe_move, held_back, rounding  # as in `check.py`
    double aliased
    double lowest_mean, highest_mean  # which the link nears and never reaches
    bint is_least_squares, is_canonical
    bint is_mean  # whether the ridge stands beside the mean of the loss, and not its sum
    int max_iter


cdef double rough_predictor(int link, double mean) noexcept nogil:
    """The link of a mean, for a start. The probit is about 0.6 times the logit."""
    if link == LOGIT or link == PROBIT:
        return log(mean / (1 - mean)) * (1 if link == LOGIT else 0.6)
    if link == CLOGLOG:
        return log(-log1p(-mean))
    return log(mean) if link == LOG else 1 / mean if link == INVERSE else mean


cdef class GroupNewton:
    """The room in which one thread fits groups, one after another."""

    cdef GroupRows rows
    cdef GroupRule rule
    cdef Cholesky cholesky
    cdef Scratch memory
    cdef Py_ssize_t width, size, most_size, n_null  # `size` coefficients, for one output after another
    cdef int n_iter
    # A number for each row.
    cdef double* z
    cdef double* slopes
    cdef double* curvatures
    cdef double* move  # of z, along the step
    cdef double* trial
    # A number for each coefficient, or a row.
    cdef double* ridge
    cdef double* theta
    cdef double* gradient
    cdef double* step
    cdef double* H
    cdef double* first_diagonal
    cdef double* null_space  # directions that change no predictor, orthogonal but for the intercept

    def __cinit__(self, GroupRows rows, Cholesky cholesky, GroupRule rule):
        """`cholesky` is any factor of the largest size."""
        cdef Py_ssize_t n = padded(cholesky.size)
        self.width, self.most_size = rows.batch.width, cholesky.size
        self.rows, self.cholesky, self.rule, self.memory = rows, cholesky, rule, Scratch((5 + 2 * n) * n)
        self.ridge, self.theta = self.memory.data, self.memory.data + n
        self.gradient, self.step = self.theta + n, self.theta + 2 * n
        self.H, self.null_space = self.step + n, self.step + n + n * n
        self.first_diagonal = self.null_space + n * n

    def fit(
        self, const double[::1] ridge, const int64_t[::1] starts,
        double[:, :, :] coef, double[:, :] intercept, int32_t[:, :] n_iter, signed char[:, :] outcomes,
    ):
        """Fit the rows from starts[g] to starts[g + 1], for each g. `coef` must hold zeros."""
        cdef GroupRows rows = self.rows
        cdef Py_ssize_t g, j, k
        cdef double weight, strength
        cdef double* theta
        cdef int outcome
        with nogil:
            for g in range(outcomes.shape[0]):
                if not rows.copy(Span(starts[g], starts[g + 1])) or self.width * rows.size > self.most_size:
                    continue
                self.size, weight = self.width * rows.size, sum_of(rows.weights, rows.n_rows)
                strength = weight if self.rule.is_mean else 1
                for k in range(self.width):
                    self.ridge[k * rows.size] = 0
                    for j in range(1, rows.size):
                        self.ridge[k * rows.size + j] = ridge[rows.sources[j]] * strength
                for j in range(self.size):
                    self.theta[j] = self.step[j] = 0
                self.n_iter = self.n_null = 0
                outcome = self.descend(self.begin(weight), weight)
                for k in range(self.width):
                    theta = self.theta + k * rows.size
                    self.shorten(theta)
                    outcomes[g, k], n_iter[g, k] = outcome, self.n_iter
                    intercept[g, k] = theta[0] - dot(rows.centre, theta + 1, rows.X.n_dense)
                    for j in range(1, rows.size):
                        coef[g, k, rows.sources[j]] = theta[j]

    cdef double begin(self, double weight) noexcept nogil:
        """Go to the model with no columns, and factor its Hessian. Return its value, or else infinity."""
        cdef double* spare = self.rows.spare
        self.z, self.slopes, self.curvatures = self.rows.offset, spare, spare + self.rows.stride
        self.move, self.trial = spare + 2 * self.rows.stride, spare + 3 * self.rows.stride
        self.step[0] = self.null_intercept(weight) if self.rows.fit_intercept else 0
        self.rows.combine(self.step, self.move)
        cdef double value = self.advance(1)
        return value if self.leave_out_dependent(self.curvatures) else INFINITY

    cdef double null_intercept(self, double weight) noexcept nogil:
        """About the best intercept of a model with no columns. Under a log link, offsets act by their exp."""
        cdef Py_ssize_t i, n = self.rows.n_vectors * LANES
        cdef int link = self.rows.batch.loss.link
        cdef double mean = dot(self.rows.weights, self.rows.y, n) / weight
        if not self.rule.lowest_mean < mean < self.rule.highest_mean:
            return 0
        if link != LOG or not self.rows.batch.offset:
            return rough_predictor(link, mean) - dot(self.rows.weights, self.rows.offset, n) / weight
        for i in range(self.rows.n_vectors):
            store(self.trial + i * LANES, vec_exp(load(self.rows.offset + i * LANES)))
        return log(mean * weight / dot(self.rows.weights, self.trial, n))

    cdef double null_value(self, double first_value, double weight) noexcept nogil:
        """The loss of the best constant. With an offset or no intercept, the start's may be far larger."""
        cdef Loss loss = self.rows.batch.loss
        cdef Py_ssize_t i
        cdef Terms terms
        if self.width > 1 or (self.rows.fit_intercept and not self.rows.batch.offset):
            return fabs(first_value)
        cdef double mean = dot(self.rows.weights, self.rows.y, self.rows.n_vectors * LANES) / weight
        if not self.rule.lowest_mean < mean < self.rule.highest_mean:
            return min(fabs(first_value), weight)
        cdef vec z = splat(rough_predictor(loss.link, mean)), losses = splat(0)
        for i in range(self.rows.n_vectors):
            terms = loss_terms(&loss, load(self.rows.y + i * LANES), z)
            losses += load(self.rows.weights + i * LANES) * terms.loss
        return min(fabs(first_value), fabs(total(losses)))

    cdef int descend(self, double value, double weight) noexcept nogil:
        cdef GroupRule rule = self.rule
        cdef bint is_logistic = self.rows.batch.loss.family == BINOMIAL and self.rows.batch.loss.link == LOGIT
        cdef Py_ssize_t j, size = self.size
        cdef double goal, decrement, share = rule.tol * min(rule.many_rows / self.rows.n_rows, 1.0)
        cdef double null_value = self.null_value(value, weight)
        if not value < INFINITY:
            return UNSETTLED
        for j in range(size):
            self.first_diagonal[j] = self.H[j * (size + 1)] if self.cholesky.inverse_pivots[j] else 0
        while self.n_iter < rule.max_iter:
            self.n_iter += 1
            goal = rule.last_step * share * (fabs(value) + rule.tol * null_value)
            if not (decrement := self.find_step(goal)) < INFINITY:
                break
            # The step removes most of the decrement, but none of a rise beyond that of its model.
            if decrement <= goal and self.model_error() - decrement <= goal / max(rule.last_step, 1.0):
                add_scaled(self.theta, 1, self.step, size)
                return CONVERGED
            if decrement <= rule.tol * null_value and self.runs_off():
                return SEPARATED
            if is_logistic and decrement <= SMALL_FALL * value and self.rows.largest(self.move) <= SURE_MOVE:
                self.advance_logistic()
            else:
                value = self.search(value + rule.rounding * (fabs(value) + null_value))
            if value == INFINITY or not (rule.is_least_squares or self.renew()):
                break
        return UNSETTLED

    cdef bint renew(self) noexcept nogil:
        """Take the Hessian at the new point. False if it has lost a direction."""
        cdef Py_ssize_t rank = self.cholesky.rank
        self.write_hessian()
        cdef bint has_rank = self.cholesky.refactor(self.H, self.size, self.rule.aliased) == rank
        return has_rank and not self.has_underflowed()

    cdef bint has_underflowed(self) noexcept nogil:
        """Whether all of a column's rows are so far down a tail that exp hides any further move."""
        cdef Py_ssize_t j
        for j in range(self.size):
            if self.H[j * (self.size + 1)] < UNDERFLOWED * self.first_diagonal[j]:
                return True
        return False

    cdef double search(self, double ceiling) noexcept nogil:
        """Take the step, and halve it until the objective is below the ceiling. Return that, or infinity."""
        cdef double length = 1, value = self.advance(1)
        cdef int _
        for _ in range(MOST_HALVINGS):
            if value <= ceiling:
                return value
            length /= 2
            value = self.advance(-length)
        return INFINITY

    cdef double advance(self, double length) noexcept nogil:
        """Go so far along the step, find each row's derivatives there, and return the objective."""
        cdef Loss loss = self.rows.batch.loss
        cdef Py_ssize_t i
        cdef vec losses = splat(0)
        cdef Terms terms
        self.shift(length)
        for i in range(self.rows.n_vectors):
            terms = loss_terms(&loss, load(self.rows.y + i * LANES), load(self.z + i * LANES))
            losses += load(self.rows.weights + i * LANES) * terms.loss
            self.keep_derivatives(i * LANES, terms.slope, chosen_curvature(&loss, terms, POSITIVE))
        return total(losses) + self.penalty()

    cdef void advance_logistic(self) noexcept nogil:
        """A whole step without the objective, whose logarithms take longer than the rest."""
        cdef Py_ssize_t i
        cdef Terms terms
        self.shift(1)
        for i in range(self.rows.n_vectors):
            terms = logistic_terms(load(self.rows.y + i * LANES), load(self.z + i * LANES))
            self.keep_derivatives(i * LANES, terms.slope, terms.observed)

    cdef inline void shift(self, double length) noexcept nogil:
        add_scaled(self.theta, length, self.step, self.size)
        add_scaled(self.z, length, self.move, self.width * self.rows.stride)

    cdef double penalty(self) noexcept nogil:
        cdef Py_ssize_t j
        cdef double twice = 0
        for j in range(self.size):
            twice += self.ridge[j] * self.theta[j] * self.theta[j]
        return twice / 2

    cdef inline void keep_derivatives(self, Py_ssize_t row, vec slope, vec curvature) noexcept nogil:
        cdef vec weight = load(self.rows.weights + row)
        store(self.slopes + row, weight * slope)
        store(self.curvatures + row, weight * curvature)

    cdef void write_hessian(self) noexcept nogil:
        self.write_block(self.curvatures)

    cdef void write_block(self, const double* curvatures) noexcept nogil:
        cdef Py_ssize_t j
        self.rows.write_gram(curvatures, self.H)
        for j in range(self.rows.size):
            self.H[j * self.rows.size + j] += self.ridge[j]

    cdef void write_gradient(self) noexcept nogil:
        cdef Py_ssize_t j, k, place, size = self.rows.size, n = self.rows.n_vectors * LANES
        for k in range(self.width):
            for j in range(size):
                place = k * size + j
                self.gradient[place] = dot(self.rows.column(j), self.slopes + k * self.rows.stride, n)
                self.gradient[place] += self.ridge[place] * self.theta[place]

    cdef double find_step(self, double goal) noexcept nogil:
        """Set Newton's step and each row's move along it, and return the decrement."""
        cdef Py_ssize_t j
        self.write_gradient()
        for j in range(self.size):
            self.step[j] = -self.gradient[j]
        self.cholesky.solve_one(self.step)
        self.combine(self.step, self.move)
        return -dot(self.gradient, self.step, self.size)

    cdef void combine(self, const double* w, double* out) noexcept nogil:
        """The predictors of these coefficients, for one output after another."""
        cdef Py_ssize_t k
        for k in range(self.width):
            self.rows.combine(w + k * self.rows.size, out + k * self.rows.stride)

    cdef void write_free_move(self) noexcept nogil:
        """Set `trial` to each row's move along the unpenalised part of the step."""
        cdef Py_ssize_t j
        for j in range(self.size):
            self.gradient[j] = 0 if self.ridge[j] else self.step[j]
        self.combine(self.gradient, self.trial)

    cdef double model_error(self) noexcept nogil:
        """As in `solvers/check.py`: the rise above the tangent, and what a lent curvature holds back."""
        cdef Loss loss = self.rows.batch.loss
        cdef Py_ssize_t i
        cdef vec y, z, move, lent, rise = splat(0)
        cdef Terms here, there
        if self.rule.is_least_squares:
            return 0
        if self.rule.is_canonical and self.rows.largest(self.move) <= self.rule.safe_move:
            return 0
        for i in range(self.rows.n_vectors):
            y, z, move = load(self.rows.y + i * LANES), load(self.z + i * LANES), load(self.move + i * LANES)
            here, there = loss_terms(&loss, y, z), loss_terms(&loss, y, z + move)
            if any_less(there.expected, here.expected * self.rule.kept_curvature):
                return INFINITY
            lent = chosen_curvature(&loss, here, POSITIVE) - larger(here.observed, splat(0))
            there.loss += lent * move * move * self.rule.held_back
            rise += load(self.rows.weights + i * LANES) * (there.loss - here.loss - here.slope * move)
        return total(rise)

    cdef bint runs_off(self) noexcept nogil:
        """Whether the step's unpenalised part moves rows only towards a y that no finite predictor gives."""
        cdef Py_ssize_t i
        self.write_free_move()
        cdef double still = HELD_STILL * self.rows.largest(self.trial)
        for i in range(self.rows.n_rows):
            if self.trial[i] > still and self.rows.y[i] < self.rule.highest_mean:
                return False
            if self.trial[i] < -still and self.rows.y[i] > self.rule.lowest_mean:
                return False
        return still > 0

    cdef bint leave_out_dependent(self, const double* curvatures) noexcept nogil:
        """Factor one output's Hessian, and clear each column that earlier ones explain. False if in doubt."""
        cdef Py_ssize_t j, k, size = self.rows.size
        cdef double length
        cdef double* v
        self.write_block(curvatures)
        for j in range(self.rows.X.n_dense):
            if 0 < self.H[(j + 1) * (size + 1)] < (NEARLY_CONSTANT * self.rows.centre[j]) ** 2 * self.H[0]:
                return False
        self.cholesky.refactor(self.H, size, SUSPECT_PIVOT)
        for j in range(size):
            if self.cholesky.inverse_pivots[j]:
                continue
            length, v = self.length(self.rows.column(j)), self.null_space + self.n_null * size
            if length == 0:
                continue
            for k in range(size):
                v[k] = self.H[min(j, k) * size + max(j, k)]
            self.cholesky.solve_one(v)
            v[j] = -1
            self.rows.combine(v, self.trial)
            if self.ridge[j] or not self.length(self.trial) <= UNEXPLAINED * length:
                return False
            memset(self.rows.column(j), 0, self.rows.stride * sizeof(double))
            for k in range(self.n_null):
                self.remove_part(v, self.null_space + k * size)
            self.n_null += 1
        return True

    cdef inline double length(self, const double* values) noexcept nogil:
        return sqrt(dot(values, values, self.rows.n_rows))

    cdef void shorten(self, double* theta) noexcept nogil:
        """Take the least norm where a fit on its own does: in least squares, and under two rows a column."""
        cdef Py_ssize_t k
        if self.rule.is_least_squares or self.rows.n_rows < 2 * (self.rows.X.n_dense + self.rows.X.n_sparse):
            for k in range(self.n_null):
                self.remove_part(theta, self.null_space + k * self.rows.size)

    cdef void remove_part(self, double* x, const double* v) noexcept nogil:
        """Make x orthogonal to v, but for the intercept."""
        cdef Py_ssize_t n = self.rows.size - 1
        add_scaled(x, -dot(x + 1, v + 1, n) / dot(v + 1, v + 1, n), v, 1 + n)
