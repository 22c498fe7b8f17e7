# Coordinate descent on a quadratic model of the loss, plus a penalty.
#
# The loop sees a model only through `slope` and `move`. Coefficients are flat, with `width` of them for the
# intercept and then for each column.
#
# Needs matrix/storage, simd/vectors.

from libc.math cimport copysign, exp, fabs, pow, sqrt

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
    cdef readonly double cost   # rough nanoseconds spent on the rows since `expand`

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

    cdef inline Py_ssize_t after(self, Py_ssize_t j) noexcept nogil:
        """The next coefficient to visit, or `size`. An output at a time keeps its rows in the cache."""
        if j + self.width < self.size:
            return j + self.width
        return self.first + j % self.width + 1 if j + 1 < self.size else self.size

    cdef double sweep(self, double negligible, int visits) noexcept nogil:
        """Minimise over each coefficient in turn; return the gain."""
        cdef Py_ssize_t j = self.first
        cdef double gained = 0
        self.n_switched = 0
        while j < self.size:
            if visits & (NONZEROS if self.w[j] else ZEROS):
                gained += self.update(j, negligible)
            j = self.after(j)
        return gained

    cdef inline double update(self, Py_ssize_t j, double negligible) noexcept nogil:
        """Minimise over coefficient j; return the gain."""
        cdef double new, old = self.w[j], strength = self.strength * self.factors[j], power = self.power
        if self.frozen and old:
            strength, power = strength * power * raised(old, power) / fabs(old), 1
        elif self.frozen and self.factors[j]:
            return 0
        cdef double slope = self.slope(j), pull = self.diagonal[j] * old - slope
        cdef double curvature = self.diagonal[j] + self.ridge * self.factors[j]
        if not curvature > 0:
            new = 0 if strength else old
        elif self.positive and j >= self.width:
            new = shrink(curvature, pull, strength, power)
        else:
            new = copysign(shrink(curvature, fabs(pull), strength, power), pull)
        if new == old:
            return 0
        cdef double gain = self.gain(j, slope, new)
        # Above a power of 1, a coefficient too small to matter to the objective still has to balance.
        if not (gain > negligible or new == 0 or (power > 1 and fabs(new - old) > 1e-9 * fabs(new))):
            return 0
        self.move(j, new - old)
        self.w[j] = new + 0.0  # never minus zero
        self.n_switched += new * old <= 0
        return gain

    cdef double jump(self) noexcept nogil:
        """Go to `target`, and leave the place that we came from there; return the gain."""
        cdef Py_ssize_t j = self.first
        cdef double gained = 0
        while j < self.size:
            if self.target[j] != self.w[j]:
                gained += self.gain(j, self.slope(j), self.target[j])
                self.move(j, self.target[j] - self.w[j])
                self.w[j], self.target[j] = self.target[j], self.w[j]
            j = self.after(j)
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
