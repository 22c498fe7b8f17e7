# The three things that a design matrix does, X W, X'R and X'DX, on a panel of a few rows.
#
# The dense part is packed, centred and in float64, so that these loops are the same for every storage.
# Coefficients and their sums have a row for the intercept, then one for each column, and a column for each
# output.
#
# Needs linalg/tiles, matrix/in_place, matrix/sparse, matrix/storage, simd/vectors.

cdef enum:
    PANEL_SIZE = 3072  # doubles; half of the first cache
    MOST_ROWS = 256
    PAIR_BLOCK = 128  # pairs of columns, whose products are formed at a time

cdef enum Reading:  # of a panel's rows. Products with one vector read X in place, if its layout allows.
    RAW      # X w, with no centre
    CENTRED  # X w, and X'r while the rows are still in the cache
    TILED    # X W, with no centre, for rows of float64
    PACKED   # anything


@cython.final
cdef class Panel:
    cdef const Storage* X
    cdef Py_ssize_t start, count, capacity, stride
    cdef Scratch memory
    cdef double* rows
    cdef double* products  # of the same shape, for the second-order sums
    cdef double* centre
    cdef double* zeros  # the centre of packed rows
    cdef Lookahead ahead
    cdef Reading reading
    cdef bint has_twins  # whether the rows have been through `fold_rows`
    cdef (const char*)[MOST_ROWS] starts  # see `RowsInPlace`

    def __cinit__(
        self, Matrix matrix, centre, Py_ssize_t most_rows, Py_ssize_t least_rows, Reading reading=PACKED
    ):
        self.X = &matrix.storage
        cdef bint is_plain = self.X.has_plain_columns or (self.X.rows.data and not self.X.picks)
        if reading == TILED:
            is_plain = is_plain and self.X.rows.data and not self.X.rows.narrow
        self.reading = reading if is_plain else PACKED
        self.stride = row_stride(self.X.n_dense)
        cdef bint packs = self.reading == PACKED
        cdef bint is_cached = packs or (reading != RAW and self.X.rows.data)
        self.capacity = max(PANEL_SIZE // max(self.stride * is_cached, 1) // 8 * 8, least_rows)
        self.capacity = min(self.capacity, <Py_ssize_t>MOST_ROWS, padded(most_rows))
        self.memory = Scratch((2 * self.capacity * packs + 2) * self.stride)
        self.centre = self.memory.data
        self.zeros = self.centre + self.stride
        self.rows = self.zeros + self.stride
        self.products = self.rows + self.capacity * self.stride * packs
        if centre is not None and self.X.n_dense:
            given = vector_of(centre)
            memcpy(self.centre, given.data, min(self.X.n_dense, given.length) * sizeof(double))

    cdef bint advance(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Pack the next rows between start and stop; say whether there were any."""
        self.start = max(start, self.start + self.count)
        self.count, self.has_twins = min(self.capacity, stop - self.start), False
        if self.X.n_dense and self.reading == PACKED:
            pack_rows(self.X, self.start, self.count, self.centre, self.rows, self.stride)
        start = self.start + self.count
        self.ahead = memory_of_rows(self.X, start, min(start + self.capacity, stop))
        return self.count > 0

    cdef inline RowsInPlace by_rows(self, const double* packed) noexcept nogil:
        """`packed`, which has the panel's shape; or if nothing is packed, the contiguous rows of X."""
        cdef Storage X = self.X[0]
        cdef const char** starts = &self.starts[0]
        cdef Py_ssize_t i, stride = self.stride, last = self.count - 1, start = self.start
        if self.reading == PACKED:
            for i in range(padded(self.count)):
                starts[i] = <const char*>(packed + min(i, last) * stride)
            return RowsInPlace(starts, self.count, X.n_dense, False, self.zeros, 0)
        for i in range(padded(self.count)):
            starts[i] = X.rows.data + (start + min(i, last)) * X.rows.stride
        cdef RowsInPlace rows = RowsInPlace(starts, self.count, X.n_dense, X.rows.narrow, self.centre, 0)
        if self.reading == RAW:
            rows.centre, rows.distance = NULL, X.rows.stride * LANES * (1 + 64 // X.n_dense)
        return rows

    cdef void add_dots(self, const double* w, double* z) noexcept nogil:
        """z += the dense rows times one padded vector."""
        if self.reading != PACKED and self.X.has_plain_columns:
            add_columns(self.X, Span(self.start, self.start + self.count), self.centre, w, z)
        elif self.reading != PACKED and self.X.rows.narrow:
            add_row_dots(self.by_rows(NULL), True, w, z, &self.ahead)
        else:
            add_row_dots(self.by_rows(self.rows), False, w, z, &self.ahead)

    cdef void add_rows(self, const double* packed, const double* r, double* out) noexcept nogil:
        """out += the sum of the dense rows, weighted by r. See `by_rows`."""
        if self.reading != PACKED and self.X.has_plain_columns:
            add_column_dots(self.X, Span(self.start, self.start + self.count), self.centre, r, out)
        elif self.reading != PACKED and self.X.rows.narrow:
            add_rows(self.by_rows(NULL), True, r, out, &self.ahead)
        else:
            add_rows(self.by_rows(packed), False, r, out, &self.ahead)

    cdef void widen(self, double* low, double* high) noexcept nogil:
        """Lower `low` and raise `high` to the extremes of the dense columns."""
        if self.reading != PACKED and self.X.has_plain_columns:
            widen_by_columns(self.X, Span(self.start, self.start + self.count), low, high)
        elif self.reading != PACKED and self.X.rows.narrow:
            widen_by_rows(self.by_rows(NULL), True, self.zeros, low, high, &self.ahead)
        else:
            shift = self.centre if self.reading == PACKED else self.zeros
            widen_by_rows(self.by_rows(self.rows), False, shift, low, high, &self.ahead)

    cdef inline Py_ssize_t depth(self) noexcept nogil:
        return (self.count + 1) // 2 if self.has_twins else self.count

    cdef void scale_rows(
        self, const double* factors, Py_ssize_t step, Py_ssize_t width, double* out, Py_ssize_t out_stride
    ) noexcept nogil:
        """out[i, :width] = factors[i * step] * rows[i, :width], in whole vectors."""
        cdef Py_ssize_t i, j, stride = self.stride
        cdef const double* rows = self.rows
        cdef bint has_twins = self.has_twins
        cdef vec factor, x
        for i in range(self.depth()):
            factor = splat(factors[i * step])
            for j in range(padded(width) // LANES):
                x = load(rows + i * stride + j * LANES)
                x = twin_products(x, factor) if has_twins else x * factor
                store(out + i * out_stride + j * LANES, x)

    cdef const double* weighted_rows(self, const double* h) noexcept nogil:
        if not self.has_twins and all_equal(h, self.count, 1):
            return self.rows
        self.scale_rows(h, 1, self.X.n_dense, self.products, self.stride)
        return self.products

    cdef inline Product turned(
        self, const double* rows, Py_ssize_t n_columns, const double* R, Py_ssize_t width, double* out
    ) noexcept nogil:
        """out += rows[:, :n_columns]' R, where `rows` has the panel's shape and R is `spaced`."""
        return Product(
            c=out, c_stride=width, a=rows, a_stride=1, a_step=self.stride, b=R, b_stride=padded(width),
            rows=n_columns, columns=width, depth=self.depth(), scale=1,
        )

    cdef void add_transposed(
        self, const double* R, Py_ssize_t width, double* out, bint squared=False
    ) noexcept nogil:
        """out += [1 X]'R, for R of `width` columns, `spaced`. With `squared`, X's entries are squared."""
        cdef Py_ssize_t i, n_dense = self.X.n_dense
        cdef const double* rows = self.products if squared else self.rows
        for i in range(self.count * self.stride if squared else 0):
            self.products[i] = self.rows[i] * self.rows[i]
        if width == 1:
            out[0] += sum_of(R, self.count)
            if n_dense:
                self.add_rows(rows, R, out + 1)
        else:
            add_column_sums(R, self.count, width, out)
            multiply(self.turned(rows, n_dense, R, width, out + width), False, &self.ahead)
        if self.X.n_sparse:
            scatter_rows(self.X[0], self.start, self.count, R, width, out + (1 + n_dense) * width, squared)

    cdef void add_gram(
        self, double* H, Py_ssize_t width, double* out, double* cross, double* room, Share share, bint single
    ) noexcept nogil:
        """out[j, l, :] += the sum of x[j] x[l] H[i, :] over the rows x of [1 X], as `mirror_gram` expects.

        For one weight a row, the sparse-by-dense block gathers in `cross`, whose rows are whole vectors.
        Only the dense block is shared out: the first share has all the rest. With `single`, that block is
        multiplied in float32, which uses up the rows and H.
        """
        cdef Py_ssize_t n_dense = self.X.n_dense, stride = (1 + n_dense + self.X.n_sparse) * width
        cdef double* body = out + stride + width
        cdef const double* weighted = NULL
        cdef Lookahead ahead = self.ahead
        cdef Product square
        if share.index == 0:
            self.ahead = Lookahead(NULL, NULL)
            if width == 1:
                self.add_transposed(H, 1, out)
            else:
                add_column_sums(H, self.count, width, out)
            if self.X.n_sparse:
                weighted = self.weighted_rows(H) if width == 1 else NULL
                self.add_sparse_gram(H, width, weighted, out, cross)
        if single:
            fold_rows(self.rows, self.count, self.stride)
            fold_rows(H, self.count, spaced(width))
            self.has_twins, weighted = True, NULL
        if width > 1:
            if share.index == 0:
                multiply(self.turned(self.rows, n_dense, H, width, out + width), False, NULL, NULL, single)
            self.add_pairs(H, width, body, stride, room, share, &ahead)
            return
        weighted = weighted if weighted else self.weighted_rows(H)
        square = self.turned(weighted, n_dense, self.rows, n_dense, body)
        square.c_stride, square.b_stride = stride, self.stride
        multiply_lower(square, share, room, &ahead, single)

    cdef void add_sparse_gram(
        self, double* H, Py_ssize_t width, const double* weighted, double* out, double* cross
    ) noexcept nogil:
        """The products in which a sparse column takes part."""
        cdef Py_ssize_t i, first = 1 + self.X.n_dense
        cdef double* rows = out + (first * (first + self.X.n_sparse) + 1) * width
        if width == 1:
            scatter_dense(self.X[0], self.start, self.count, weighted, self.stride, cross)
            multiply_sparse(self.X, PAIRS, self.start, self.count, H, rows + self.X.n_dense)
            return
        scatter_rows(self.X[0], self.start, self.count, H, width, out + first * width, False)
        for i in range(self.count):
            scatter_wide_pairs(
                self.X[0], self.start + i, self.rows + i * self.stride, H + i * padded(width), width, rows
            )

    cdef void add_pairs(
        self, const double* H, Py_ssize_t width, double* out, Py_ssize_t stride, double* room, Share share,
        Lookahead* ahead,
    ) noexcept nogil:
        """The dense block for several weights a row: the products of pairs of columns, turned, times H."""
        cdef Py_ssize_t k, j = share.index, step = row_stride(PAIR_BLOCK + self.X.n_dense + LANES)
        cdef Py_ssize_t* places = <Py_ssize_t*>(room + self.capacity * step)
        cdef Product pairs = self.turned(room, 0, H, width, out)
        pairs.a_step = step
        while j < self.X.n_dense:
            self.scale_rows(self.rows + j, self.stride, j + 1, room + pairs.rows, step)
            for k in range(j + 1):
                places[pairs.rows + k] = j * stride + k * width
            pairs.rows, j = pairs.rows + j + 1, j + share.count
            if pairs.rows >= PAIR_BLOCK or j >= self.X.n_dense:
                multiply(pairs, False, ahead, places, self.has_twins)
                pairs.rows = 0

    cdef Py_ssize_t gram_room(self, Py_ssize_t width) noexcept nogil:
        """How many numbers `add_gram` needs as its `room`."""
        if width == 1:
            return lower_room(self.X.n_dense)
        return (self.capacity + 1) * row_stride(PAIR_BLOCK + self.X.n_dense + LANES)

    cdef void add_cross(self, const double* cross, double* out) noexcept nogil:
        """Move the sparse-by-dense sums of `add_gram` into the Gram matrix."""
        cdef Py_ssize_t j, n_dense = self.X.n_dense, size = 1 + n_dense + self.X.n_sparse
        for j in range(self.X.n_sparse):
            add_scaled(out + (1 + n_dense + j) * size + 1, 1, cross + j * self.stride, n_dense)


cdef inline Py_ssize_t spaced(Py_ssize_t width) noexcept nogil:
    """The stride of a panel's values: one output lies down the rows, several lie across padded rows."""
    return 1 if width == 1 else padded(width)


cdef inline void add_column_sums(
    const double* R, Py_ssize_t count, Py_ssize_t width, double* out
) noexcept nogil:
    """Of padded rows."""
    cdef Py_ssize_t i, left, j = 0, stride = padded(width)
    cdef vec sums
    while j < width:
        left = min(<Py_ssize_t>LANES, width - j)
        sums = load_first(out + j, left)
        for i in range(count):
            sums += load(R + i * stride + j)
        store_first(out + j, sums, left)
        j += LANES


cdef inline bint all_equal(const double* x, Py_ssize_t n, double value) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n):
        if x[j] != value:
            return False
    return True


cdef inline double sum_of(const double* x, Py_ssize_t n) noexcept nogil:
    cdef vec sums = splat(0)
    cdef Py_ssize_t j
    for j in range(n // LANES):
        sums += load(x + j * LANES)
    if n % LANES:
        sums += load_first(x + n - n % LANES, n % LANES)
    return total(sums)


def mirror_gram(sums, Py_ssize_t size, Py_ssize_t n_dense):
    """Complete the symmetric matrices that `Panel.add_gram` has summed."""
    cdef Vector gram = vector_of(sums)
    cdef Py_ssize_t j, k, c, band, width = gram.length // (size * size)
    cdef double* lower
    cdef double* upper
    for band in range((size + 7) // 8):  # eight columns at a time, to use whole cache lines
        for j in range(8 * band, size):
            for k in range(8 * band, min(8 * band + 8, j + 1)):
                lower, upper = gram.data + (j * size + k) * width, gram.data + (k * size + j) * width
                for c in range(width):
                    if j > n_dense or k == 0 < j:
                        lower[c] += upper[c]
                    upper[c] = lower[c]


@cython.final
cdef class Predictor:
    """The linear predictors of a panel's rows, `spaced`, in `z`."""

    cdef Py_ssize_t width, n_in_place
    cdef bint skips_dense  # since their coefficients are zero
    cdef const double* coef
    cdef Scratch memory
    cdef double* z
    cdef double* intercept
    cdef double* dense
    cdef const double* sparse
    cdef const double* offset

    cdef int prepare(
        self, Panel panel, const double* intercept, const double* coef, Py_ssize_t width, const double* offset
    ) except -1:
        cdef Py_ssize_t j, n_dense = panel.X.n_dense, z_size = panel.capacity * spaced(width)
        # Many outputs are read where they lie, but for the last row, whose last vector could overrun.
        self.n_in_place = max(n_dense - 1, 0) if width >= 64 else 0
        n_dense -= self.n_in_place
        self.memory = Scratch(z_size + padded(width) + padded(n_dense * spaced(width)))
        self.width, self.offset, self.coef, self.sparse = width, offset, coef, coef + panel.X.n_dense * width
        self.z = self.memory.data
        self.intercept = self.z + z_size
        self.dense = self.intercept + padded(width)
        memcpy(self.intercept, intercept, width * sizeof(double))
        coef += self.n_in_place * width
        if spaced(width) == width:
            memcpy(self.dense, coef, n_dense * width * sizeof(double))
        else:
            for j in range(n_dense):
                memcpy(self.dense + j * spaced(width), coef + j * width, width * sizeof(double))
        return 0

    cdef double compute(self, Panel panel) noexcept nogil:
        """Fill `z`. Return NaN if any of it is not finite, as a NaN or infinity in X makes it, and else 0."""
        cdef Py_ssize_t i, k, width = self.width, stride = spaced(width), size = panel.count * stride
        if width == 1:
            for i in range(padded(panel.count) // LANES):
                store(self.z + i * LANES, splat(self.intercept[0]))
            if self.offset:
                add_scaled(self.z, 1, self.offset + panel.start, panel.count)
            if panel.X.n_dense and not self.skips_dense:
                panel.add_dots(self.dense, self.z)
        else:
            for i in range(panel.count):
                for k in range(stride // LANES):
                    store(self.z + i * stride + k * LANES, load(self.intercept + k * LANES))
                if self.offset:
                    add_scaled(self.z + i * stride, 1, self.offset + (panel.start + i) * width, width)
            if not self.skips_dense:
                self.add_dense(panel)
        if panel.X.n_sparse:
            gather_rows(panel.X[0], panel.start, panel.count, self.sparse, width, self.z)
        return 0 if are_finite(self.z, size) else NAN

    cdef inline void add_dense(self, Panel panel) noexcept nogil:
        cdef Py_ssize_t width = self.width, stride = padded(width)
        cdef Product product = Product(
            c=self.z, c_stride=stride, a=panel.rows, a_stride=panel.stride, a_step=1,
            b=self.coef, b_stride=width, rows=panel.count, columns=width, depth=self.n_in_place, scale=1,
        )
        if panel.reading == TILED:
            product.a = <const double*>(panel.X.rows.data + panel.start * panel.X.rows.stride)
            product.a_stride = panel.X.rows.stride // <Py_ssize_t>sizeof(double)
        multiply(product, False, &panel.ahead)
        product.a, product.depth = product.a + self.n_in_place, panel.X.n_dense - self.n_in_place
        product.b, product.b_stride, product.columns = self.dense, stride, stride
        multiply(product, False, &panel.ahead)
