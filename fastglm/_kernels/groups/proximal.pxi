# Proximal Newton on small groups: each step goes to the minimum of the quadratic model plus a convex penalty.
#
# Needs coordinate/descent, coordinate/gram, coordinate/targets, groups/newton, groups/rows.

cdef double STEP_PRECISION = 1e-4  # the share of the goal to which a model is minimised

cdef enum:
    FEW_CYCLES = 20  # beyond which a model's descent may be crawling along a valley


@cython.final
cdef class GroupProximal(GroupNewton):
    """For one output, and a penalty that leaves no room for separation.

    The model has every column of X, and a group only those that its rows use.
    """

    cdef GramModel model
    cdef Descent run
    cdef double alpha, weight  # of the penalty, and of the group's rows
    cdef Scratch by_column
    cdef double* spread  # a vector of the model's

    def penalize(self, PenaltyKernel penalty, double alpha):
        if self.width != 1 or penalty.size != self.most_size or self.rows.most_size != self.most_size:
            raise ValueError("the penalty is that of another model")
        self.model, self.alpha = GramModel(np.zeros((penalty.size, penalty.size)), False, penalty), alpha
        self.run, self.by_column = Descent(0, FEW_CYCLES), Scratch(2 * penalty.size)
        self.spread = self.by_column.data

    def duality_gap(self):
        """That of the last group, for least squares with the elastic net."""
        cdef double penalty = self.penalty()
        return max(penalty + dual_shortfall(self.model, max(self.advance(0) - penalty, 0.0)), 0.0)

    cdef inline Py_ssize_t place(self, Py_ssize_t j) noexcept nogil:
        return 1 + self.rows.sources[j] if j else 0

    cdef double* write_spread(self, const double* values, double* out) noexcept nogil:
        cdef Py_ssize_t j
        memset(out, 0, self.most_size * sizeof(double))
        for j in range(self.size):
            out[self.place(j)] = values[j]
        return out

    cdef double begin(self, double weight) noexcept nogil:
        memset(self.ridge, 0, self.size * sizeof(double))  # the penalty has it
        self.weight = weight
        self.model.penalty.alpha = self.alpha * (weight if self.rule.is_mean else 1)
        return GroupNewton.begin(self, weight)

    cdef double penalty(self) noexcept nogil:
        return self.model.penalty.value(self.write_spread(self.theta, self.spread))

    cdef bint leave_out_dependent(self, const double* curvatures) noexcept nogil:
        """The penalty chooses among dependent columns."""
        return self.renew()

    cdef bint renew(self) noexcept nogil:
        cdef Py_ssize_t j, k, size = self.size
        self.write_hessian()
        memset(self.model.H, 0, self.most_size**2 * sizeof(double))
        for j in range(size):
            for k in range(j, size):
                self.model.gram[self.place(j), self.place(k)] = self.H[j * size + k]
                self.model.gram[self.place(k), self.place(j)] = self.H[j * size + k]
        self.model.take_hessian(self.rows.fit_intercept)
        for j in range(1, size):  # centring has left nothing of a column, or its squares have overflowed
            if self.H[j * (size + 1)] and not 0 < self.model.diagonal[self.place(j)] < INFINITY:
                return False
        # The intercept alone can run off, and so far in one step that exp hides any further move.
        return not self.rows.fit_intercept or self.H[0] > UNDERFLOWED * self.weight

    cdef double find_step(self, double goal) noexcept nogil:
        """The decrement is twice the model's fall, or NaN where the Gram matrix may hide more."""
        cdef Py_ssize_t j
        self.write_gradient()
        cdef double* gradient = self.write_spread(self.gradient, self.spread + self.most_size)
        self.model.set_anchor(self.write_spread(self.theta, self.spread), gradient)
        self.model.restart()
        self.run.begin(STEP_PRECISION * goal)
        self.model.descend(self.run, INFINITY)
        self.model.copy_solution(self.spread)
        for j in range(self.size):
            self.step[j] = self.spread[self.place(j)] - self.theta[j]
        self.combine(self.step, self.move)
        if self.model.has_valley() or not self.run.left <= goal:
            return NAN
        return 2 * (self.run.gained + self.model.intercept_gain)

    cdef bint runs_off(self) noexcept nogil:
        return False

    cdef void shorten(self, double* theta) noexcept nogil:
        """End exactly on the bounds that the last step went to."""
        cdef Py_ssize_t j
        for j in range(1, self.size):
            theta[j] = self.model.w[self.place(j)]
