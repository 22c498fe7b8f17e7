# Newton's method for softmax on small groups. Each vector over the rows has a copy for each class.
#
# Needs groups/newton, groups/rows, linalg/cholesky, simd/vectors.

cdef double ABSENT_SHARE = 1e-3  # of the weight, which a start gives to a class that has no rows


@cython.final
cdef class GroupSoftmax(GroupNewton):
    """`curvatures` holds the probabilities. Each column's coefficients sum to zero over the classes."""

    cdef Scratch by_class
    cdef double* block

    def __cinit__(self, GroupRows rows, Cholesky cholesky, GroupRule rule):
        cdef Py_ssize_t length = padded(self.width * rows.most_stride)
        self.by_class = Scratch(5 * length + rows.most_size**2)
        self.z, self.slopes = self.by_class.data, self.by_class.data + length
        self.curvatures, self.move = self.z + 2 * length, self.z + 3 * length
        self.trial, self.block = self.z + 4 * length, self.z + 5 * length

    cdef double begin(self, double weight) noexcept nogil:
        cdef Py_ssize_t i, k, size = self.rows.size
        cdef double mean = 0
        if self.rows.batch.offset or not self.leave_out_dependent(self.rows.weights):
            return INFINITY
        cdef Py_ssize_t rank = self.width * self.cholesky.rank
        if self.rows.fit_intercept:
            for i in range(self.rows.n_rows):
                self.step[<Py_ssize_t>self.rows.y[i] * size] += self.rows.weights[i]
            for k in range(self.width):
                self.step[k * size] = log(self.step[k * size] or ABSENT_SHARE * weight)
                mean += self.step[k * size] / self.width
            for k in range(self.width):
                self.step[k * size] -= mean
        memset(self.z, 0, self.width * self.rows.stride * sizeof(double))
        self.combine(self.step, self.move)
        cdef double value = self.advance(1)
        self.write_hessian()
        return value if self.cholesky.refactor(self.H, self.size, self.rule.aliased) == rank else INFINITY

    cdef double advance(self, double length) noexcept nogil:
        cdef Py_ssize_t i, k, row, place, stride = self.rows.stride
        cdef vec top, normaliser, weight, p, is_own, losses = splat(0)
        self.shift(length)
        for i in range(self.rows.n_vectors):
            row, top, normaliser = i * LANES, splat(-INFINITY), splat(0)
            for k in range(self.width):
                top = larger(top, load(self.z + k * stride + row))
            for k in range(self.width):
                p = vec_exp(load(self.z + k * stride + row) - top)
                store(self.curvatures + k * stride + row, p)
                normaliser += p
            weight = load(self.rows.weights + row)
            losses += weight * vec_log(normaliser)
            normaliser = reciprocal(normaliser)
            for k in range(self.width):
                place = k * stride + row
                is_own = larger(1.0 - magnitude(load(self.rows.y + row) - <double>k), splat(0))
                p = load(self.curvatures + place) * normaliser
                losses += weight * is_own * (top - load(self.z + place))
                store(self.curvatures + place, p)
                store(self.slopes + place, weight * (p - is_own))
        return total(losses) + self.penalty()

    cdef void write_hessian(self) noexcept nogil:
        """A number added to a column in every class changes nothing, so any curvature may be put there."""
        cdef Py_ssize_t i, j, k, c, size = self.rows.size, stride = self.rows.stride
        cdef const double* p = self.curvatures
        cdef double* corner
        cdef double level
        for k in range(self.width):
            for c in range(k, self.width):
                for i in range(self.rows.n_vectors * LANES):
                    self.trial[i] = self.rows.weights[i] * p[k * stride + i] * ((k == c) - p[c * stride + i])
                self.rows.write_gram(self.trial, self.block)
                corner = self.H + (k * self.size + c) * size
                for i in range(size):
                    for j in range(i, size):
                        corner[i * self.size + j] = corner[j * self.size + i] = self.block[i * size + j]
        for j in range(size):
            corner, level = self.H + j * (self.size + 1), 0
            for k in range(self.width):
                level += corner[k * size * (self.size + 1)] / self.width**2
            for k in range(self.width):
                corner[k * size * (self.size + 1)] += self.ridge[j]
                for c in range(k, self.width):
                    corner[(k * self.size + c) * size] += level

    cdef double model_error(self) noexcept nogil:
        """Only a step that changes no log-odds much is trusted."""
        cdef Py_ssize_t k
        for k in range(self.width):
            if not 2 * self.rows.largest(self.move + k * self.rows.stride) <= self.rule.safe_move:
                return INFINITY
        return 0

    cdef bint runs_off(self) noexcept nogil:
        """Whether along the step's unpenalised part, no class gains on any row's own."""
        cdef Py_ssize_t i, k, stride = self.rows.stride
        cdef double lead, least = 0, most = 0
        self.write_free_move()
        for i in range(self.rows.n_rows):
            for k in range(self.width):
                lead = self.trial[<Py_ssize_t>self.rows.y[i] * stride + i] - self.trial[k * stride + i]
                least, most = min(least, lead), max(most, lead)
        return -least < HELD_STILL * most
