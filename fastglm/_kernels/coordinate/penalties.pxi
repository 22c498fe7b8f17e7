# A penalty as coordinate descent sees it: its value, derivatives and prox, by coefficient or by block.
#
# Needs matrix/storage, simd/vectors.

import numpy as np

from libc.math cimport INFINITY, copysign, exp, fabs, pow, sqrt

cdef double DIFFERENCE = 1e-4  # the relative step for the derivatives of a penalty that is written in Python


cpdef inline double shrink(double a, double b, double strength, double power) noexcept nogil:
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
    if w < 1e-290:
        return w
    for _ in range(50):  # Newton's method in log(w), where the slope is convex
        pull = strength * power * pow(w, power - 1)
        change = (a * w + pull - b) / (a * w + (power - 1) * pull)
        w *= exp(-change)
        if not change > 1e-9:
            break
    return w


cdef struct Members:  # coefficients that share a norm
    const int64_t* members
    Py_ssize_t size


@cython.final
cdef class PenaltyKernel:
    """alpha * sum(factors * f(scales * w) + ridges * w**2 / 2), for lower <= w <= upper.

    f is |w|**power, or the `custom` penalty. On the `members` of a block it is their Euclidean norm instead.
    `spec` is a `KernelSpec`. Coefficients are flat, with `width` for the intercept and then for each column.
    """

    cdef Py_ssize_t size, width, n_blocks
    cdef double alpha, power
    cdef double cost  # rough nanoseconds that it adds to the update of a coefficient
    cdef bint frozen  # zeros stay, and a concave penalty is replaced by its tangent
    cdef bint is_convex, is_custom, has_kinks
    cdef bint is_curved  # whether f has a second derivative that a Newton step must know of
    cdef object spec, failure
    cdef Scratch memory
    cdef double* factors
    cdef double* scales
    cdef double* ridges
    cdef double* lower
    cdef double* upper
    cdef int64_t* block_of  # or -1
    cdef const int64_t[::1] members, starts

    def __init__(self, spec, Py_ssize_t n_columns, Py_ssize_t width):
        cdef Py_ssize_t j, size = (1 + n_columns) * width
        self.spec, self.size, self.width, self.power = spec, size, width, spec.power
        self.is_convex, self.has_kinks = spec.is_convex, spec.has_kinks
        self.is_custom = spec.custom is not None
        self.cost = 5000 if self.is_custom else 200 * (self.power not in (0, 1))
        self.memory = Scratch(6 * size)
        self.factors = self.spread(0, 0, spec.factors)
        self.scales = self.spread(1, 1, spec.scales)
        self.ridges = self.spread(2, 0, spec.ridges)
        self.lower = self.spread(3, -INFINITY, spec.lower)
        self.upper = self.spread(4, INFINITY, spec.upper)
        self.block_of = <int64_t*>(self.memory.data + 5 * size)
        memset(self.block_of, -1, size * sizeof(int64_t))
        if spec.members is not None:
            self.enlist_blocks(spec.members, spec.starts)
        self.is_curved = self.power > 1 or self.is_custom or self.n_blocks > 0
        for j in range(size):
            if self.scales[j] != 1 and self.block_of[j] < 0 and not self.is_custom:
                self.factors[j] *= pow(self.scales[j], self.power)

    cdef double* spread(self, Py_ssize_t place, double at_intercept, values) except NULL:
        """A vector by coefficient, from one number or from one for each column."""
        cdef double* out = self.memory.data + place * self.size
        cdef Py_ssize_t j, k, n_columns = self.size // self.width - 1
        cdef double same = values if isinstance(values, float) else 0
        cdef const double* each = numbers_of(None if isinstance(values, float) else values, n_columns)
        for k in range(self.width):
            out[k] = at_intercept
            for j in range(n_columns):
                out[(1 + j) * self.width + k] = each[j] if each else same
        return out

    cdef int enlist_blocks(self, const int64_t[::1] members, const int64_t[::1] starts) except -1:
        cdef Py_ssize_t b, a
        self.members, self.starts, self.n_blocks = members, starts, starts.shape[0] - 1
        for b in range(self.n_blocks):
            if not 0 <= starts[b] < starts[b + 1] <= members.shape[0]:
                raise ValueError("the blocks' starts are out of order")
            for a in range(starts[b], starts[b + 1]):
                if not self.width <= members[a] < self.size:
                    raise ValueError("a block has a member that is no coefficient")
                self.block_of[members[a]] = b
        return 0

    cdef double ask(self, bint for_prox, double w, double step) noexcept with gil:
        """The custom penalty's prox or value. An exception is kept for `raise_failure`."""
        try:
            if self.failure is None:
                custom, entry = self.spec.custom, np.array([[w]])
                return np.asarray(custom.prox(entry, step) if for_prox else custom.value(entry)).item()
        except BaseException as failure:
            self.failure = failure
        return 0

    cdef int raise_failure(self) except -1:
        if self.failure is not None:
            raise self.failure
        return 0

    cdef inline double clip(self, Py_ssize_t j, double w) noexcept nogil:
        return min(max(w, self.lower[j]), self.upper[j])

    cdef inline bint is_held(self, Py_ssize_t j, double w) noexcept nogil:
        """Whether w lies where the penalty is not smooth."""
        return (w == 0 and self.alpha * self.factors[j] > 0) or w == self.lower[j] or w == self.upper[j]

    cdef inline double kink(self, Py_ssize_t j) noexcept nogil:
        """The multiple of |w|, if that is the penalty's form."""
        return self.alpha * self.factors[j] if self.power == 1 and not self.is_custom else 0

    cdef inline double ridge(self, Py_ssize_t j) noexcept nogil:
        return self.alpha * self.ridges[j]

    cdef inline double within_piece(self, Py_ssize_t j, double w, double new) noexcept nogil:
        """Where a move from w to `new` first meets a bound or a kink, or else `new`."""
        if self.has_kinks and new * w < 0 and self.alpha * self.factors[j] > 0 and self.block_of[j] < 0:
            new = 0
        return self.clip(j, new)

    cdef inline double f(self, Py_ssize_t j, double w) noexcept nogil:
        if self.is_custom:
            return self.ask(False, self.scales[j] * w, 0)
        return fabs(w) if self.power == 1 or w == 0 else pow(fabs(w), self.power)

    cdef inline double rise(self, Py_ssize_t j, double old, double new) noexcept nogil:
        """Of the penalty, as coefficient j moves. A block's norm is left to `block_rise`."""
        cdef double change = self.ridge(j) * (new - old) * (new + old) / 2
        if self.alpha * self.factors[j] and self.block_of[j] < 0:
            change += self.alpha * self.factors[j] * (self.f(j, new) - self.f(j, old))
        return change

    cdef inline double slope(self, Py_ssize_t j, double w) noexcept nogil:
        """The derivative of alpha * factors * f, for a coefficient in no block."""
        cdef double strength = self.alpha * self.factors[j], h = DIFFERENCE * w
        if not (w and strength):
            return 0
        if self.is_custom:
            return strength * (self.f(j, w + h) - self.f(j, w - h)) / (2 * h)
        return copysign(strength, w) if self.power == 1 else strength * self.power * self.f(j, w) / w

    cdef inline double curvature(self, Py_ssize_t j, double w) noexcept nogil:
        """The derivative of `slope`, or 0 where that is negative."""
        cdef double h = DIFFERENCE * w
        if not w:
            return 0
        if self.is_custom:
            return max((self.slope(j, w + h) - self.slope(j, w - h)) / (2 * h), 0.0)
        return min(self.slope(j, w) / w * (self.power - 1), 1e300) if self.power > 1 else 0

    cdef inline double minimiser(self, Py_ssize_t j, double a, double b, double old) noexcept nogil:
        """The w that minimises a w**2 / 2 - b w plus the penalty of coefficient j, which is now `old`."""
        cdef double new, strength = self.alpha * self.factors[j], s = self.scales[j]
        a += self.ridge(j)
        if not a > 0:
            return self.clip(j, 0 if strength else old)
        if strength and not self.is_convex and (self.frozen or self.clip(j, 0)):
            new = copysign(shrink(a, fabs(b), fabs(self.slope(j, old)), 1), b) if old else 0
        elif strength and self.is_custom:
            new = self.ask(True, s * b / a, s * s * strength / a) / s
        else:
            new = copysign(shrink(a, fabs(b), strength, self.power), b)
        if self.lower[j] <= new <= self.upper[j]:
            return new
        new = self.clip(j, new)
        if not (self.is_convex or self.frozen or self.clip(j, 0)):  # zero may beat the bound
            return new if new * (a * new / 2 - b) + strength * self.f(j, new) < 0 else 0
        return new

    cdef inline Members block(self, Py_ssize_t b) noexcept nogil:
        return Members(&self.members[self.starts[b]], self.starts[b + 1] - self.starts[b])

    cdef inline double norm(self, Members block, const double* w) noexcept nogil:
        cdef Py_ssize_t a
        cdef double squares = 0
        for a in range(block.size):
            squares += (self.scales[block.members[a]] * w[block.members[a]]) ** 2
        return sqrt(squares)

    cdef inline bint is_zero(self, Members block, const double* w) noexcept nogil:
        cdef Py_ssize_t a
        for a in range(block.size):
            if w[block.members[a]]:
                return False
        return True

    cdef double total_rise(self, const double* old, const double* new) noexcept nogil:
        cdef Py_ssize_t b, j
        cdef double change = 0
        for j in range(self.width, self.size):
            change += self.rise(j, old[j], new[j]) if old[j] != new[j] else 0
        for b in range(self.n_blocks):
            change += self.block_rise(self.block(b), old, new)
        return change

    cdef double value(self, const double* w) noexcept nogil:
        cdef Py_ssize_t b, j
        cdef double value = 0
        for j in range(self.width, self.size):
            value += self.rise(j, 0, w[j]) if w[j] else 0
        for b in range(self.n_blocks):
            value += self.alpha * self.factors[self.block(b).members[0]] * self.norm(self.block(b), w)
        return value

    cdef double block_rise(self, Members block, const double* old, const double* new) noexcept nogil:
        """Of the block's term. It comes from the change in the squares, which does not cancel."""
        cdef Py_ssize_t a, j
        cdef double change = 0, before = 0, after = 0
        for a in range(block.size):
            j = block.members[a]
            change += self.scales[j] * (new[j] - old[j]) * self.scales[j] * (new[j] + old[j])
            before, after = before + (self.scales[j] * old[j]) ** 2, after + (self.scales[j] * new[j]) ** 2
        return self.alpha * self.factors[j] * change / (sqrt(before) + sqrt(after)) if change else 0

    cdef void minimise_block(self, Members block, const double* a, const double* b, double* w) noexcept nogil:
        """Set w, which holds a guess, to minimise sum(a w**2 / 2 - b w) + t |s w| within the bounds.

        `a` is positive and has the ridge. With r = |s w|, w = clip(b r / (a r + t s**2)), so r solves
        |s w(r)| / r = 1. The reciprocal of that is nearly linear in r, which suits Newton's method.
        """
        cdef double t = self.alpha * self.factors[block.members[0]], r = self.norm(block, w)
        cdef double low = 0, high = INFINITY, squares = 0, start = r, descent, s, share, new
        cdef Py_ssize_t k, j, _
        for k in range(block.size):
            j, w[block.members[k]] = block.members[k], 0
            if self.clip(j, 0):
                squares, r = INFINITY, max(r, fabs(self.scales[j] * self.clip(j, 0)))
            elif self.clip(j, b[k]):
                squares += (b[k] / self.scales[j]) ** 2
        if sqrt(squares) <= t:
            return
        for _ in range(100):
            squares = descent = 0
            for k in range(block.size):
                j = block.members[k]
                s, share = self.scales[j], 1 / (a[k] * r + t * self.scales[j] ** 2)
                w[j] = self.clip(j, b[k] * share * r)
                if w[j] == b[k] * share * r and self.clip(j, b[k]):
                    squares += (s * b[k] * share) ** 2
                    descent += (s * b[k] * share) ** 2 * a[k] * share
                elif w[j]:
                    squares += (s * w[j] / r) ** 2
                    descent += (s * w[j] / r) ** 2 / r
            low, high = (r, high) if squares > 1 else (low, r)
            new = r + squares * (sqrt(squares) - 1) / descent
            if not fabs(new - r) > 1e-13 * r + 1e-4 * fabs(r - start):
                break
            r = new if low < new < high else (low + high) / 2
