# Least squares with many targets. Each loop takes a block of them at a time, so that it stays in the cache.
#
# Needs linalg/tiles, matrix/panels, matrix/storage, simd/vectors.

cpdef enum:
    TARGET_BLOCK = 48

cdef enum:
    ROW_BLOCK = 96
    BLOCK_VECTORS = TARGET_BLOCK >> HALVINGS


def add_target_products(
    Matrix matrix, centre, const double[:, ::1] y, const double[::1] shift, weights,
    Py_ssize_t start, Py_ssize_t stop, out, tuple share=(0, 1),
):
    """With r = y - shift, add r'Wr and then [1, X - centre]'Wr, for one block of targets after another."""
    cdef Py_ssize_t i, k, block, first, count, size = 1 + matrix.storage.n_dense + matrix.storage.n_sparse
    cdef Py_ssize_t n_blocks = (y.shape[1] + TARGET_BLOCK - 1) // TARGET_BLOCK
    cdef Span blocks = Span(n_blocks * share[0] // share[1], n_blocks * (share[0] + 1) // share[1])
    cdef double* sums = <double*>numbers_of(out, n_blocks * (1 + size) * TARGET_BLOCK)
    cdef const double* w = numbers_of(weights, y.shape[0])
    cdef Panel panel = Panel.__new__(Panel, matrix, centre, stop - start, ROW_BLOCK)
    cdef Scratch R = Scratch(panel.capacity * TARGET_BLOCK)
    cdef vec[BLOCK_VECTORS] squares, shifts
    cdef vec r, weight
    cdef double* own
    cdef const double* row
    with nogil:
        while panel.advance(start, stop):
            for block in range(blocks.start, blocks.stop):
                own, first = sums + block * (1 + size) * TARGET_BLOCK, block * TARGET_BLOCK
                count = y.shape[1] - first
                for k in range(BLOCK_VECTORS):
                    squares[k] = load(own + k * LANES)
                    shifts[k] = load_within(&shift[first], k * LANES, count)
                for i in range(panel.count):
                    row, weight = &y[panel.start + i, first], splat(w[panel.start + i] if w else 1)
                    for k in range(BLOCK_VECTORS):
                        r = load_within(row, k * LANES, count) - shifts[k]
                        store(R.data + i * TARGET_BLOCK + k * LANES, weight * r)
                        squares[k] += weight * r * r
                    fetch_far(row + TARGET_BLOCK, TARGET_BLOCK * sizeof(double))
                for k in range(BLOCK_VECTORS):
                    store(own + k * LANES, squares[k])
                panel.add_transposed(R.data, TARGET_BLOCK, own + TARGET_BLOCK)


cdef inline vec load_within(const double* x, Py_ssize_t k, Py_ssize_t count) noexcept nogil:
    """The numbers from x[k], and zeros from x[count] on."""
    if k + LANES <= count:
        return load(x + k)
    return load_first(x + k, count - k) if k < count else splat(0)


def add_squared_residuals(
    const double[:, ::1] U, const double[:, ::1] weights, const double[:, ::1] y, const double[::1] shift,
    const double[:, ::1] gains, const double[:, ::1] C, double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """out[a] += weights[:, a] @ (y - shift - U @ diag(gains[:, a]) @ C) ** 2, on some blocks of targets."""
    cdef Py_ssize_t a, i, k, block, top, first, count, place, n_rows = U.shape[0], rank = U.shape[1]
    cdef Py_ssize_t n_alphas = gains.shape[1]
    cdef Scratch memory = Scratch((n_alphas * rank + 2 * ROW_BLOCK) * TARGET_BLOCK)
    cdef double* targets = memory.data
    cdef double* residuals = targets + ROW_BLOCK * TARGET_BLOCK
    cdef double* steps = residuals + ROW_BLOCK * TARGET_BLOCK  # for each alpha
    cdef Product product = Product(residuals, TARGET_BLOCK, NULL, rank, 1, NULL, TARGET_BLOCK, 0, 0, rank, -1)
    cdef vec[BLOCK_VECTORS] sums
    cdef vec r
    with nogil:
        for block in range(start, stop):
            first = block * TARGET_BLOCK
            count = product.columns = min(y.shape[1] - first, <Py_ssize_t>TARGET_BLOCK)
            for a in range(n_alphas):
                for i in range(rank):
                    for k in range(BLOCK_VECTORS):
                        r = load_within(&C[i, first], k * LANES, count) * gains[i, a]
                        store(steps + (a * rank + i) * TARGET_BLOCK + k * LANES, r)
            for top in range((n_rows + ROW_BLOCK - 1) // ROW_BLOCK):
                top *= ROW_BLOCK
                product.a, product.rows = &U[top, 0], min(n_rows - top, <Py_ssize_t>ROW_BLOCK)
                for i in range(product.rows):
                    for k in range(BLOCK_VECTORS):
                        r = load_within(&y[top + i, first], k * LANES, count)
                        r -= load_within(&shift[first], k * LANES, count)
                        store(targets + i * TARGET_BLOCK + k * LANES, r)
                    if top + ROW_BLOCK + i < n_rows:
                        fetch_far(&y[top + ROW_BLOCK + i, first], count * sizeof(double))
                memcpy(residuals, targets, product.rows * TARGET_BLOCK * sizeof(double))
                for a in range(n_alphas):
                    product.b = steps + a * rank * TARGET_BLOCK
                    multiply(product)
                    for k in range(BLOCK_VECTORS):
                        sums[k] = splat(0)
                    for i in range(product.rows):
                        for k in range(BLOCK_VECTORS):
                            place = i * TARGET_BLOCK + k * LANES
                            r = load(residuals + place)
                            sums[k] += r * r * weights[top + i, a]
                            store(residuals + place, load(targets + place))  # for the next alpha
                    add_scaled(&out[a, first], 1, <double*>sums, count)
