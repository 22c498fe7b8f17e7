# Leave-one-out errors of ridge: at every penalty in one pass, or at one from its Cholesky factor.
#
# Needs linalg/cholesky, linalg/tiles, matrix/panels, matrix/storage, simd/vectors.


def write_leave_one_out(
    Matrix matrix, centre, tuple factors, y, weights, out, Py_ssize_t start, Py_ssize_t stop
):
    """With u = basis'[1 x], write (y[t] - u'steps[:, t, a]) / (1 - weight * (u * u)'gains[:, a])."""
    cdef const double[:, ::1] basis = factors[0], gains = factors[1], steps = factors[2]
    cdef Py_ssize_t i, j, t, rank = basis.shape[1], n_alphas = gains.shape[1], n_errors = steps.shape[1]
    cdef Py_ssize_t n_rows = matrix.storage.n_rows, n_targets = n_errors // n_alphas
    cdef const double* targets = numbers_of(y, n_rows * n_targets)
    cdef const double* w = numbers_of(weights, n_rows)
    cdef double* errors = <double*>numbers_of(out, n_rows * n_errors)
    cdef Panel panel = Panel.__new__(Panel, matrix, centre, stop - start, 96)
    cdef Predictor u = Predictor.__new__(Predictor)
    u.prepare(panel, &basis[0, 0], &basis[0, 0] + rank, rank, NULL)
    cdef Py_ssize_t width = n_errors + n_alphas, stride = padded(width), u_stride = spaced(rank)
    cdef Scratch memory = Scratch((rank + panel.capacity + 1) * stride)
    cdef double* both = memory.data  # `steps` beside `gains`
    cdef double* sums = both + rank * stride
    cdef double* row
    cdef double weight, residual
    cdef Product product
    with nogil:
        for j in range(rank):
            memcpy(both + j * stride, &steps[j, 0], n_errors * sizeof(double))
            memcpy(both + j * stride + n_errors, &gains[j, 0], n_alphas * sizeof(double))
        while panel.advance(start, stop):
            u.compute(panel)
            memset(sums, 0, panel.count * stride * sizeof(double))
            product = Product(sums, stride, u.z, u_stride, 1, both, stride, panel.count, n_errors, rank, 1)
            multiply(product)
            for j in range(panel.count * u_stride):
                u.z[j] *= u.z[j]
            product.c, product.b, product.columns = sums + n_errors, both + n_errors, n_alphas
            multiply(product)
            for i in range(panel.start, panel.start + panel.count):
                row, weight = sums + (i - panel.start) * stride, w[i] if w else 1
                for t in range(n_targets):
                    for j in range(n_alphas):
                        residual = targets[i * n_targets + t] - row[t * n_alphas + j]
                        errors[i * n_errors + t * n_alphas + j] = residual / (1 - weight * row[n_errors + j])


def add_inverse_forms(Cholesky factor, const double[:, ::1] vectors, double[::1] out):
    """Add x'(U'U)^-1 x for each x that is one of the `vectors`, with zeros in front to fill it out."""
    cdef Py_ssize_t i, j, group, count = vectors.shape[0], n = vectors.shape[1]
    cdef Py_ssize_t skipped = factor.size - n, stride = row_stride(count)
    cdef const double* U = factor.memory.data + skipped * (factor.stride + 1)
    cdef Scratch memory = Scratch(n * stride)
    cdef Substitution solution = Substitution(U, factor.stride, 1, memory.data, stride, n, count)
    cdef double* z
    with nogil:
        for group in range((count + 7) // 8):  # eight at a time, to write whole cache lines
            for j in range(n):
                for i in range(8 * group, min(8 * group + 8, count)):
                    solution.Z[j * stride + i] = vectors[i, j]
        for j in range(n):
            z = reduced_row(&solution, j)
            for i in range(count):
                z[i] *= factor.inverse_pivots[skipped + j]
                out[i] += z[i] * z[i]
