# The design matrix as the kernels see it. Only the primitives in this file know how it is stored.
#
# Needs simd/vectors.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

cdef enum:
    STREAM_LEAD = 64  # rows between asking for part of a column and reading it


ctypedef fused integer:
    int32_t
    int64_t


cdef struct Strip:  # numbers a fixed count of bytes apart
    const char* data
    Py_ssize_t stride
    bint narrow  # four bytes each (float32, int32), else eight


cdef struct Storage:  # dense columns, followed by the columns of a CSR matrix
    Py_ssize_t n_rows, n_dense, n_sparse
    const int64_t* picks  # which stored rows are in view; NULL for all
    Strip rows            # the first number of each dense row; no data unless rows are contiguous
    Strip* columns        # each dense column otherwise
    bint has_plain_columns  # each dense column is contiguous, with every row in view
    Strip values, indices, starts  # contiguous
    Py_ssize_t n_indices
    Py_ssize_t lookahead  # how many non-zeros ahead to ask for; 0 if rows are not read in order
    bint has_long_rows    # so long that they repay the mispredicted end of an unrolled loop


cdef struct Span:  # where a row's non-zeros lie in `values` and `indices`
    Py_ssize_t start, stop


cdef inline double number_at(const Strip* strip, Py_ssize_t k) noexcept nogil:
    cdef const char* place = strip.data + k * strip.stride
    return (<const float*>place)[0] if strip.narrow else (<const double*>place)[0]


cdef inline vec load_numbers(const char* start, bint narrow, Py_ssize_t k, Py_ssize_t count) noexcept nogil:
    """Up to LANES of `count` contiguous numbers from the k-th, and then zeros."""
    count = min(count, <Py_ssize_t>LANES)
    if narrow:
        return load_first(<const float*>start + k, count)
    return load_first(<const double*>start + k, count)


cdef inline double value_at(const Storage* X, Py_ssize_t k) noexcept nogil:
    """Non-zero k."""
    return (<const float*>X.values.data)[k] if X.values.narrow else (<const double*>X.values.data)[k]


cdef inline Py_ssize_t index_at(const Strip* strip, Py_ssize_t k) noexcept nogil:
    return (<const int32_t*>strip.data)[k] if strip.narrow else (<const int64_t*>strip.data)[k]


cdef inline Py_ssize_t stored_row(const Storage* X, Py_ssize_t i) noexcept nogil:
    return X.picks[i] if X.picks else i


cdef inline Span nonzeros(const Storage* X, Py_ssize_t i) noexcept nogil:
    cdef Span span
    i = stored_row(X, i)
    span.start, span.stop = index_at(&X.starts, i), index_at(&X.starts, i + 1)
    return span


cdef inline void centre_row(
    double* out, const floating* x, const double* centre, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j + LANES <= n:
        store(out + j, load(x + j) - load(centre + j))
        j += LANES
    if j < n:
        store(out + j, load_first(x + j, n - j) - load_first(centre + j, n - j))


cdef inline void pack_row(const Storage* X, Py_ssize_t i, const double* centre, double* out) noexcept nogil:
    """Write the dense part of row i, less `centre`, as padded(n_dense) doubles."""
    cdef Py_ssize_t j, row = stored_row(X, i)
    if X.rows.data == NULL:
        for j in range(padded(X.n_dense)):
            out[j] = number_at(&X.columns[j], row) - centre[j] if j < X.n_dense else 0
    elif X.rows.narrow:
        centre_row(out, <const float*>(X.rows.data + row * X.rows.stride), centre, X.n_dense)
    else:
        centre_row(out, <const double*>(X.rows.data + row * X.rows.stride), centre, X.n_dense)


cdef inline vec load_column(const Strip* column, Py_ssize_t row, Py_ssize_t lead) noexcept nogil:
    """LANES successive numbers of a column. It asks for those that lie `lead` rows further on."""
    cdef double[LANES] gathered
    cdef const char* place = column.data + row * column.stride
    cdef int lane
    if column.stride == (4 if column.narrow else 8):
        prefetch_far(place + lead * column.stride)  # the hardware cannot follow a stream for each column
        prefetch_far(place + (lead + LANES - 1) * column.stride)
        return load(<const float*>place) if column.narrow else load(<const double*>place)
    for lane in range(LANES):
        gathered[lane] = number_at(column, row + lane)
    return load(&gathered[0])


cdef inline void pack_squares(
    const Storage* X, Py_ssize_t row, const double* centre, double* out, Py_ssize_t stride, Py_ssize_t lead
) noexcept nogil:
    """Pack LANES successive stored rows of a matrix that lies by columns."""
    cdef vec[LANES] square
    cdef Py_ssize_t j = 0, lane
    while j < X.n_dense:
        for lane in range(LANES):
            square[lane] = splat(0)
            if j + lane < X.n_dense:
                square[lane] = load_column(&X.columns[j + lane], row, lead) - centre[j + lane]
        transpose(square)
        for lane in range(LANES):
            store(out + lane * stride + j, square[lane])
        j += LANES


cdef inline bint successive(const Storage* X, Py_ssize_t i) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(1, LANES):
        if stored_row(X, i + lane) != stored_row(X, i) + lane:
            return False
    return True


cdef void pack_rows(
    const Storage* X, Py_ssize_t start, Py_ssize_t count, const double* centre, double* out, Py_ssize_t stride
) noexcept nogil:
    """pack_row for `count` rows from `start`, written `stride` doubles apart."""
    cdef Storage own = X[0]  # no store can change a local copy, so its fields stay in registers
    cdef Py_ssize_t i = 0
    if own.rows.data:
        for i in range(count):
            if own.picks:
                fetch_row(&own, start + i + 8)
            pack_row(&own, start + i, centre, out + i * stride)
        return
    while i < count:
        if i + LANES <= count and successive(X, start + i):
            pack_squares(X, stored_row(X, start + i), centre, out + i * stride, stride, STREAM_LEAD)
            i += LANES
        else:
            pack_row(X, start + i, centre, out + i * stride)
            i += 1


cdef inline Storage dense_columns(Storage X, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """A view of some of the dense columns."""
    if X.rows.data:
        X.rows.data += start * (4 if X.rows.narrow else 8)
    else:
        X.columns += start
    X.n_dense = stop - start
    return X


cdef inline Lookahead memory_of_rows(const Storage* X, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Where the dense part of some rows lies, if that is one stretch with few gaps."""
    if X.rows.data == NULL or X.picks or not 0 < X.rows.stride <= 16 * X.n_dense or stop <= start:
        return Lookahead(NULL, NULL)
    return Lookahead(X.rows.data + start * X.rows.stride, X.rows.data + stop * X.rows.stride)


cdef inline void fetch_row(const Storage* X, Py_ssize_t i) noexcept nogil:
    """Ask for the dense part of row i ahead of its use, if it is contiguous."""
    if X.rows.data and i < X.n_rows:
        fetch(X.rows.data + stored_row(X, i) * X.rows.stride, X.n_dense * (4 if X.rows.narrow else 8))


cdef inline void fetch_nonzeros(const Storage* X, Py_ssize_t i) noexcept nogil:
    """Ask for the sparse part of row i ahead of its use."""
    cdef Span span = nonzeros(X, i)
    fetch(X.values.data + span.start * X.values.stride, (span.stop - span.start) * X.values.stride)
    fetch(X.indices.data + span.start * X.indices.stride, (span.stop - span.start) * X.indices.stride)


cdef struct Layout:
    Strip strip  # along the first axis
    Py_ssize_t length, width, width_stride


cdef Layout layout_of(array) except *:
    """Where an array's numbers lie. The caller keeps the array alive."""
    cdef Py_buffer view
    cdef Layout layout
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    layout.strip = Strip(<const char*>view.buf, view.strides[0], view.itemsize == 4)
    layout.length = view.shape[0]
    layout.width = view.shape[1] if view.ndim == 2 else 1
    layout.width_stride = view.strides[1] if layout.width > 1 else view.itemsize
    PyBuffer_Release(&view)
    return layout


cdef struct Vector:
    double* data
    Py_ssize_t length


cdef Vector vector_of(array) except *:
    """The numbers of a contiguous float64 array, at a fifth of the cost of a typed memoryview."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef Vector vector = Vector(<double*>view.buf, view.len // 8 if view.itemsize == 8 else -1)
    PyBuffer_Release(&view)
    if vector.length < 0:
        raise ValueError("expected float64 numbers")
    return vector


cdef const double* numbers_of(array, Py_ssize_t count) except? NULL:
    """The start of a contiguous float64 array of `count` numbers, or NULL for None."""
    if array is None:
        return NULL
    cdef Vector vector = vector_of(array)
    if vector.length != count:
        raise ValueError(f"expected {count} float64 numbers")
    return vector.data


def first_aligned(numbers):
    """The place of the first that starts a cache line. NumPy takes far longer to give an address."""
    return -<uintptr_t>layout_of(numbers).strip.data % CACHE_LINE // sizeof(double)


@cython.final
cdef class Matrix:
    """Pointers into a design's arrays, taken once so that each kernel call is cheap.

    `dense` is a 2-D array or a list of columns; `csr` is (values, indices, starts, n_columns), already
    passed by `check_compressed`; `picks` holds row numbers. Numbers are aligned float32 or float64.
    """

    cdef Storage storage
    cdef object arrays

    def __cinit__(self, Py_ssize_t n_rows, dense, csr, picks):
        cdef Storage* X = &self.storage
        cdef Layout layout
        cdef Py_ssize_t j
        self.arrays = dense, csr, picks
        X.n_rows = n_rows
        if picks is not None:
            X.picks = <const int64_t*>layout_of(picks).strip.data
        if csr is not None:
            X.values, X.indices = layout_of(csr[0]).strip, layout_of(csr[1]).strip
            X.n_indices, X.lookahead = len(csr[1]), 256 if picks is None else 0
            X.has_long_rows = X.n_indices > 16 * len(csr[2])
            X.starts, X.n_sparse = layout_of(csr[2]).strip, csr[3]
        if isinstance(dense, list):
            self.allocate_columns(len(dense))
            for j in range(X.n_dense):
                X.columns[j] = layout_of(dense[j]).strip
        elif dense is not None:
            layout = layout_of(dense)
            if layout.width_stride == (4 if layout.strip.narrow else 8):
                X.rows, X.n_dense = layout.strip, layout.width
            else:
                self.allocate_columns(layout.width)
                for j in range(X.n_dense):
                    X.columns[j] = layout.strip
                    X.columns[j].data += j * layout.width_stride
        X.has_plain_columns = X.columns != NULL and picks is None
        for j in range(X.n_dense if X.has_plain_columns else 0):
            X.has_plain_columns &= X.columns[j].stride == (4 if X.columns[j].narrow else 8)

    @property
    def has_plain_columns(self):
        return self.storage.has_plain_columns

    cdef int allocate_columns(self, Py_ssize_t count) except -1:
        self.storage.columns = <Strip*>calloc(count + 1, sizeof(Strip))
        if self.storage.columns == NULL:
            raise MemoryError(f"no memory for {count} columns")
        self.storage.n_dense = count
        return 0

    def __dealloc__(self):
        free(self.storage.columns)
