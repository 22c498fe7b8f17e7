# When a run of coordinate descent may end.
#
# Needs simd/vectors.

from libc.math cimport INFINITY, log1p

cpdef enum:
    MOST_CYCLES = 200   # over a Gram matrix, before the loss is consulted again
    MOST_SWEEPS = 1000  # over columns

cdef double LAST_SHARE = 0.01, FORCING = 3  # the most of its gain that it may leave: outright, and over value
cdef double LONGEST_TAIL = 1000  # steps, for which gains that have stopped falling are taken to go on
cdef double FADING = 0.7  # of the memory of a slow descent, by each later one


@cython.final
cdef class Descent:
    """What a run of steps has `gained`, and an estimate of what is `left`."""

    cdef public double enough  # that it may leave
    cdef public double budget  # for the model's cost
    cdef public double value   # of the loss, if the run may also leave about the error of the model
    cdef public double pace    # steps that earlier runs needed for an e-fold: slow directions hide so long
    cdef public double most_gain  # beyond which the model is surely wrong
    cdef public bint is_rough     # whether it may overlook a valley
    cdef readonly Py_ssize_t most_steps, n_steps
    cdef readonly double gained, left
    cdef double[MOST_SWEEPS + 1] totals

    def __cinit__(self, double enough, most_steps):
        self.most_steps = min(most_steps, MOST_SWEEPS)
        self.budget = self.value = self.most_gain = INFINITY
        self.begin(enough)

    cdef void begin(self, double enough) noexcept nogil:
        self.enough, self.n_steps, self.gained, self.left = enough, 0, 0, INFINITY

    cdef void note(self, double gain, double hidden) noexcept nogil:
        """Estimate what is left by Aitken's extrapolation, from the last two thirds of the run.

        Gains say little of a narrow valley, so a run that must be exact also counts what one has `hidden`.
        """
        cdef Py_ssize_t n = self.n_steps + 1, span = n // 3
        cdef double late, early, ahead, pace = self.pace
        gain = gain if gain > 0 else 0
        self.n_steps, self.gained = n, self.gained + gain
        self.totals[n] = self.gained
        self.left = gain * (pace * max(pace / n, 1.0) if pace else LONGEST_TAIL)
        if gain and span:
            late = self.gained - self.totals[n - span]
            early = self.totals[n - span] - self.totals[n - 2 * span]
            ahead = late * (min(late / (early - late), LONGEST_TAIL) if late < early else LONGEST_TAIL)
            self.left = max(ahead, self.left) if pace else ahead
        if not self.is_rough and self.model_error() <= self.enough:
            self.left = max(self.left, hidden)

    cdef inline double model_error(self) noexcept nogil:
        cdef double share = FORCING * self.gained / self.value if self.value else LAST_SHARE
        return self.gained * min(share, LAST_SHARE)

    cdef inline bint is_within(self, double multiple) noexcept nogil:
        return not self.left > multiple * max(self.enough, self.model_error())

    cdef inline bint may_go_on(self, double cost) noexcept nogil:
        return self.n_steps < self.most_steps and cost <= self.budget and self.gained <= self.most_gain

    def next_pace(self):
        cdef double e_folds = log1p(self.gained / self.left) if self.left else INFINITY
        return max(self.n_steps / max(e_folds, 1.0), FADING * self.pace, 1.0)
