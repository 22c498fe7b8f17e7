# Dual coordinate ascent on sparse rows: see `solvers/smooth/sdca.py`.
#
# Needs glm/losses, glm/sums, matrix/panels, matrix/sparse, matrix/storage, simd/vectors.

from libc.math cimport fabs, log

cdef enum:
    MOST_NEWTON_STEPS = 30


cdef struct Standing:  # of rows, as their visits found them
    double loss, curvature
    double gap  # twice the duality gap: residual**2 / curvature, but linear in a residual beyond that


def write_row_squares(Matrix matrix, double[::1] out, Py_ssize_t start, Py_ssize_t stop):
    """The sum of squares of each sparse row."""
    cdef Storage X = matrix.storage
    cdef Py_ssize_t i, k
    cdef Span span
    cdef double squares
    with nogil:
        for i in range(start, stop):
            span, squares = nonzeros(&X, i), 0
            for k in range(span.start, span.stop):
                squares += value_at(&X, k) * value_at(&X, k)
            out[i] = squares


@cython.final
cdef class RowAction:
    """Keeps theta[1:] = X'duals. A visit to a row solves ridge * duals + slopes = 0 for that row's duals."""

    cdef Batch batch
    cdef double ridge
    cdef const double* squares
    cdef double* duals
    cdef double* theta
    cdef double* gaps    # of each row, at its last visit
    cdef Scratch memory
    cdef double* z       # the row's predictors, which follow its duals
    cdef double* change  # of its duals, in this visit
    cdef double* step    # of its duals, by Newton's method
    cdef double* chances
    cdef object arrays

    def __cinit__(self, Batch batch, double ridge, squares, duals, theta, gaps):
        cdef const Storage* X = &batch.matrix.storage
        cdef Py_ssize_t room = padded(batch.width)
        self.batch, self.ridge, self.arrays = batch, ridge, (squares, duals, theta, gaps)
        self.squares = numbers_of(squares, X.n_rows)
        self.duals = <double*>numbers_of(duals, X.n_rows * batch.width)
        self.theta = <double*>numbers_of(theta, (1 + X.n_sparse) * batch.width)
        self.gaps = <double*>numbers_of(gaps, X.n_rows)
        self.memory = Scratch(4 * room)
        self.z = self.memory.data
        self.change, self.step, self.chances = self.z + room, self.z + 2 * room, self.z + 3 * room

    def visit(
        self, const int64_t[::1] order, double pull, Py_ssize_t start, Py_ssize_t stop, double[::1] out
    ):
        """Visit the rows `order[start:stop]`, and add their `Standing` to `out`.

        The intercept, theta[0], moves as if it were a column whose square is `pull`.
        """
        cdef Storage X = self.batch.matrix.storage
        cdef Py_ssize_t i, k, width = self.batch.width
        cdef Standing found
        cdef bint is_scattered = width == 1 and X.n_sparse > 2**17  # beyond the second cache
        X.lookahead = 0
        with nogil:
            for k in range(start, stop):
                self.fetch_records(&X, order[min(k + 12, stop - 1)])
                fetch_nonzeros(&X, order[min(k + 4, stop - 1)])
                if is_scattered:
                    self.fetch_coefficients(&X, order[min(k + 1, stop - 1)])
                i = order[k]
                if not self.batch.weight(i) > 0:
                    continue
                memcpy(self.z, self.theta, width * sizeof(double))
                if self.batch.offset:
                    add_scaled(self.z, 1, self.batch.offset + i * width, width)
                gather_rows(X, i, 1, self.theta + width, width, self.z)
                found = self.settle(i, self.squares[i] + pull)
                out[0], out[1], out[2] = out[0] + found.loss, out[1] + found.curvature, out[2] + found.gap
                self.gaps[i] = found.gap
                move_by(self.theta, pull, self.change, width)
                scatter_rows(X, i, 1, self.change, width, self.theta + width, False)

    cdef inline void fetch_records(self, const Storage* X, Py_ssize_t i) noexcept nogil:
        prefetch(X.starts.data + stored_row(X, i) * X.starts.stride)
        prefetch(self.batch.y + i)
        prefetch(self.squares + i)
        fetch(self.duals + i * self.batch.width, self.batch.width * sizeof(double))

    cdef inline void fetch_coefficients(self, const Storage* X, Py_ssize_t i) noexcept nogil:
        cdef Span span = nonzeros(X, i)
        cdef Py_ssize_t k
        for k in range(span.start, span.stop):
            prefetch(self.theta + 1 + index_at(&X.indices, k))

    cdef inline Standing settle(self, Py_ssize_t i, double gain) noexcept nogil:
        """Solve for row i's duals, which move its predictors by `gain` times their `change`."""
        cdef Py_ssize_t k, count, width = self.batch.width
        cdef bint is_linear = self.batch.loss.link == IDENTITY
        cdef double move, share
        cdef Standing first, latest
        for k in range(width):
            self.change[k] = 0
        for count in range(MOST_NEWTON_STEPS):
            latest = self.single_step(i, gain) if width == 1 else self.softmax_step(i, gain)
            first, move = first if count else latest, 0
            for k in range(0 if is_linear else width):
                move = max(move, gain * fabs(self.step[k]))
            share = 1 if move <= 2 else 2 / move  # longer steps can cycle on a sigmoid
            move_by(self.change, share, self.step, width)
            move_by(self.duals + i * width, share, self.step, width)
            if not move > 0.5:
                break
            move_by(self.z, share * gain, self.step, width)
        return first

    cdef inline Standing single_step(self, Py_ssize_t i, double gain) noexcept nogil:
        cdef Terms terms = loss_terms(&self.batch.loss, splat(self.batch.y[i]), splat(self.z[0]))
        cdef double weight = self.batch.weight(i), curvature = weight * first_lane(terms.observed)
        cdef double residual = self.ridge * self.duals[i] + weight * first_lane(terms.slope)
        cdef double scale = curvature + (0 if self.batch.loss.link == IDENTITY else fabs(residual))
        self.step[0] = -residual / (self.ridge + gain * curvature)
        return Standing(weight * first_lane(terms.loss), curvature, residual * residual / max(scale, 1e-300))

    cdef inline Standing softmax_step(self, Py_ssize_t i, double gain) noexcept nogil:
        """Sherman and Morrison's rule inverts the Jacobian, ridge + gain * weight * (diag(p) - p p')."""
        cdef Py_ssize_t k, width = self.batch.width, label = <Py_ssize_t>self.batch.y[i]
        cdef double top, normaliser, weight = self.batch.weight(i), stiffness = gain * weight
        cdef double* p = self.chances
        cdef double* step = self.step
        memcpy(p, self.z, padded(width) * sizeof(double))
        softmax(p, 1, width, &top, &normaliser)
        cdef Standing found = Standing(
            weight * (log(normaliser) + top - self.z[label]), weight * (1 - dot(p, p, width)) / width, 0
        )
        for k in range(width):
            step[k] = weight * ((k == label) - p[k]) - self.ridge * self.duals[i * width + k]
            found.gap += step[k] * step[k] / (weight * p[k] + fabs(step[k]) + 1e-300)
            step[k] /= self.ridge + stiffness * p[k]
        cdef double along = stiffness * dot(p, step, width)
        for k in range(width):
            p[k] /= self.ridge + stiffness * p[k]
        add_scaled(step, along / (self.ridge * sum_of(p, width)), p, width)
        return found


cdef inline void move_by(double* w, double a, const double* x, Py_ssize_t n) noexcept nogil:
    """`add_scaled` for numbers that are read again at once, which a masked store would delay."""
    cdef Py_ssize_t k
    for k in range(n):
        w[k] += a * x[k]
