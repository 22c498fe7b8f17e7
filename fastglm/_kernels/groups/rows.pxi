# One small group of rows at a time, copied by columns, so that every loop runs down the rows in whole vectors
# however few the columns are.
#
# Needs glm/sums, linalg/tiles, matrix/columns, matrix/storage, simd/vectors.

cpdef enum:
    MOST_GROUP_COLUMNS = 255

cdef enum:
    GROUP_ROOM = 1 << 18  # the most numbers in the copy, which should stay in the second cache
    GRAM_TILE = 3
    SPARE_VECTORS = 4


def order_by_group(const int64_t[::1] codes, int64_t[::1] next_place, int64_t[::1] order):
    """A counting sort of the rows whose code is not negative. `next_place` holds where each group starts."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(codes.shape[0]):
            if codes[i] >= 0:
                order[next_place[codes[i]]] = i
                next_place[codes[i]] += 1


def predict_by_group(
    Matrix matrix, const int64_t[::1] groups, const double[:, :, ::1] coef, const double[:, ::1] intercept,
    double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """Write each row's linear predictors under its group's coefficients, by group, output and column."""
    cdef Storage X = matrix.storage
    cdef Py_ssize_t i, k, c, g, n_groups = min(coef.shape[0], intercept.shape[0])
    cdef Scratch memory = Scratch(2 * padded(X.n_dense))
    cdef double* row = memory.data + padded(X.n_dense)
    cdef Span span = Span(0, 0)
    cdef double z
    with nogil:
        for i in range(start, stop):
            g = groups[i]
            if not 0 <= g < n_groups or coef.shape[2] != X.n_dense + X.n_sparse:
                raise ValueError("The shapes of coef_ and intercept_ do not fit the groups and the columns.")
            pack_row(&X, i, memory.data, row)
            if X.n_sparse:
                span = nonzeros(&X, i)
            for c in range(out.shape[1]):
                z = intercept[g, c] + dot(row, &coef[g, c, 0], X.n_dense)
                for k in range(span.start, span.stop):
                    z += value_at(&X, k) * coef[g, c, X.n_dense + index_at(&X.indices, k)]
                out[i, c] = z


cdef inline Py_ssize_t copy_size(Py_ssize_t size, Py_ssize_t n_rows) noexcept nogil:
    return (3 + SPARE_VECTORS + size + GRAM_TILE) * row_stride(n_rows)


@cython.final
cdef class GroupRows:
    """A has the intercept's column, the dense columns less a centre, and the sparse ones that the rows use.

    The last row is repeated, with no weight, to fill the last vector.
    """

    cdef Batch batch
    cdef Storage X
    cdef const int64_t* order  # of the batch's rows; NULL for all in turn
    cdef bint fit_intercept
    cdef Py_ssize_t n_rows, n_vectors, stride, size, most_size, most_stride, room
    cdef Py_ssize_t[MOST_GROUP_COLUMNS] sources  # the column of X for each of A's
    cdef Scratch memory
    cdef double* places  # the column of A for each sparse one; 0 where it has none
    cdef double* centre
    cdef double* square  # a few dense rows
    cdef double* y
    cdef double* weights
    cdef double* offset
    cdef double* spare  # SPARE_VECTORS more of the same length
    cdef double* A

    def __cinit__(self, Batch batch, order, Py_ssize_t most_rows, bint fit_intercept):
        self.batch, self.X, self.fit_intercept = batch, batch.matrix.storage, fit_intercept
        if order is not None:
            if self.X.picks:
                raise ValueError("only a whole table can be put in another order")
            self.order = self.X.picks = <const int64_t*>layout_of(order).strip.data
            self.X.n_rows = len(order)
        self.most_size = min(1 + self.X.n_dense + self.X.n_sparse, <Py_ssize_t>MOST_GROUP_COLUMNS)
        cdef Py_ssize_t width = padded(self.X.n_dense)
        self.room = min(copy_size(self.most_size, most_rows + 2 * LANES + 8), <Py_ssize_t>GROUP_ROOM)
        self.most_stride = min(most_rows + 2 * LANES + 8, self.room // (3 + SPARE_VECTORS + GRAM_TILE))
        self.memory = Scratch(self.room + (4 + LANES) * width + self.X.n_sparse)
        self.y, self.centre = self.memory.data, self.memory.data + self.room
        self.square, self.places = self.centre + width, self.centre + (4 + LANES) * width

    cdef inline double* column(self, Py_ssize_t j) noexcept nogil:
        return self.A + j * self.stride

    cdef bint copy(self, Span rows) noexcept nogil:
        """Take those rows, if there is room."""
        cdef Py_ssize_t i, row
        self.n_rows = rows.stop - rows.start
        self.n_vectors, self.stride = padded(self.n_rows) // LANES, row_stride(self.n_rows)
        if not self.n_rows or self.X.n_dense >= self.most_size or not self.choose_columns(rows):
            return False
        if copy_size(self.size, self.n_rows) > self.room:
            return False
        self.weights, self.offset = self.y + self.stride, self.y + 2 * self.stride
        self.spare, self.A = self.y + 3 * self.stride, self.y + (3 + SPARE_VECTORS) * self.stride
        self.copy_vector(rows, self.batch.y, 0, self.y)
        self.copy_vector(rows, self.batch.weights, 1, self.weights)
        self.copy_vector(rows, self.batch.offset, 0, self.offset)
        self.copy_vector(rows, NULL, self.fit_intercept, self.A)
        for i in range(self.n_rows, self.n_vectors * LANES):
            self.weights[i] = 0
        if self.X.n_dense:
            self.copy_dense(rows)
        if self.X.n_sparse:
            self.copy_sparse(rows)
        return True

    cdef bint choose_columns(self, Span rows) noexcept nogil:
        cdef Py_ssize_t i, j, k, n_dense = self.X.n_dense
        cdef Span span
        for j in range(1 + n_dense, self.size):
            self.places[self.sources[j] - n_dense] = 0
        self.size = 1 + n_dense
        for j in range(n_dense):
            self.sources[1 + j] = j
        if not self.X.n_sparse:
            return True
        for i in range(rows.start, rows.stop):
            span = nonzeros(&self.X, i)
            for k in range(span.start, span.stop):
                j = index_at(&self.X.indices, k)
                if not self.places[j] and not self.insert_column(n_dense + j):
                    return False
        for j in range(1 + n_dense, self.size):
            self.places[self.sources[j] - n_dense] = j
        return True

    cdef bint insert_column(self, Py_ssize_t source) noexcept nogil:
        """Columns stay in order, since of those that depend on each other it is the last that gets 0."""
        cdef Py_ssize_t k = self.size
        if k == self.most_size:
            return False
        while k > 1 and self.sources[k - 1] > source:
            self.sources[k] = self.sources[k - 1]
            k -= 1
        self.sources[k], self.places[source - self.X.n_dense] = source, 1
        self.size += 1
        return True

    cdef void copy_vector(self, Span rows, const double* values, double default, double* out) noexcept nogil:
        cdef Py_ssize_t i, n = self.n_rows
        cdef const int64_t* order = self.order
        if not values:
            for i in range(n):
                out[i] = default
        elif order:
            for i in range(n):
                out[i] = values[order[rows.start + i]]
        else:
            memcpy(out, values + rows.start, n * sizeof(double))
            fetch_far(values + rows.stop, n * sizeof(double))  # the next group's
        for i in range(n, padded(n)):
            out[i] = out[n - 1]

    cdef void copy_dense(self, Span rows) noexcept nogil:
        """The centre is the median of the first, middle and last rows."""
        cdef vec[LANES] square
        cdef Storage X = self.X
        cdef Py_ssize_t i, j, lane, row, width = padded(X.n_dense), stride = self.stride
        cdef double* packed = self.square
        cdef double* out
        memset(self.centre, 0, width * sizeof(double))
        if self.fit_intercept:
            for i in range(3):
                pack_row(&X, rows.start + i * (self.n_rows - 1) // 2, self.centre, packed + i * width)
            for j in range(width // LANES):
                out = packed + j * LANES
                store(self.centre + j * LANES, median(load(out), load(out + width), load(out + 2 * width)))
        for i in range(self.n_vectors):
            for lane in range(LANES):
                row = min(rows.start + i * LANES + lane, rows.stop - 1)
                fetch_row(&X, row + 24)
                pack_row(&X, row, self.centre, packed + lane * width)
            for j in range(width // LANES):
                for lane in range(LANES):
                    square[lane] = load(packed + lane * width + j * LANES)
                transpose(square)
                out = self.column(1 + j * LANES) + i * LANES
                for lane in range(LANES):
                    if j * LANES + lane < X.n_dense:
                        store(out + lane * stride, square[lane])

    cdef void copy_sparse(self, Span rows) noexcept nogil:
        cdef Py_ssize_t i, k, first = 1 + self.X.n_dense
        cdef Span span
        memset(self.column(first), 0, (self.size - first) * self.stride * sizeof(double))
        for i in range(self.n_vectors * LANES):
            span = nonzeros(&self.X, min(rows.start + i, rows.stop - 1))
            for k in range(span.start, span.stop):
                self.column(<Py_ssize_t>self.places[index_at(&self.X.indices, k)])[i] += value_at(&self.X, k)

    cdef void combine(self, const double* w, double* out) noexcept nogil:
        """out = A w."""
        cdef Py_ssize_t i, j, stride = self.stride, size = self.size
        cdef const double* A = self.A
        cdef vec sums
        for i in range(self.n_vectors):
            sums = splat(0)
            for j in range(size):
                sums += load(A + j * stride + i * LANES) * w[j]
            store(out + i * LANES, sums)

    cdef void write_gram(self, const double* h, double* out) noexcept nogil:
        """The upper triangle of A' diag(h) A. A tile may read columns past the last."""
        cdef vec[GRAM_TILE][GRAM_TILE] tile
        cdef vec[GRAM_TILE] scaled
        cdef Py_ssize_t i, j, k, a, b, size = self.size, stride = self.stride
        cdef Py_ssize_t n_tiles = (size + GRAM_TILE - 1) // GRAM_TILE
        cdef const double* left
        cdef const double* right
        for j in range(n_tiles):
            for k in range(j, n_tiles):
                left, right = self.column(j * GRAM_TILE), self.column(k * GRAM_TILE)
                for a in range(GRAM_TILE):
                    for b in range(GRAM_TILE):
                        tile[a][b] = splat(0)
                for i in range(self.n_vectors):
                    for a in range(GRAM_TILE):
                        scaled[a] = load(left + a * stride + i * LANES) * load(h + i * LANES)
                    for b in range(GRAM_TILE):
                        for a in range(GRAM_TILE):
                            tile[a][b] += scaled[a] * load(right + b * stride + i * LANES)
                for a in range(GRAM_TILE):
                    for b in range(GRAM_TILE):
                        if j * GRAM_TILE + a <= k * GRAM_TILE + b < size:
                            out[(j * GRAM_TILE + a) * size + k * GRAM_TILE + b] = total(tile[a][b])

    cdef double largest(self, const double* values) noexcept nogil:
        """The largest size among a number for each row."""
        cdef vec top = splat(0)
        cdef Py_ssize_t i
        for i in range(self.n_vectors):
            top = larger(top, magnitude(load(values + i * LANES)))
        return largest_lane(top)
