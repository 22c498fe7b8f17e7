# Contiguous copies of rows that X stores otherwise, for the vector loops.
#
# Columns are turned into rows a square at a time: LANES successive rows, kept until each has had its turn.
# Other rows are written number by number, well before they are read, since a vector load would wait for them.
#
# Needs matrix/storage, sgd/shuffle, sgd/sparse, sgd/steps, simd/vectors.

cdef enum:
    RING = 16  # rows that were written number by number
    EARLY = 8  # how many rows before its turn


cdef struct Stage:
    Py_ssize_t width
    double* zeros
    double* rows              # the ring, and then the squares
    Py_ssize_t written        # the first row that has not been in the ring
    Py_ssize_t n_squares      # 0 if every row goes through the ring
    Py_ssize_t[WINDOW] first  # each square's first stored row


cdef inline Py_ssize_t count_squares(const Storage* X) noexcept nogil:
    """One for each run of a large shuffle's window, or enough for a block of rows in their order."""
    if X.n_sparse or (X.picks and X.n_rows < MANY_ROWS):
        return 0
    return WINDOW if X.picks else 4


cdef inline Py_ssize_t stage_size(const Storage* X) noexcept nogil:
    if X.rows.data and X.n_sparse == 0:
        return 0
    return (1 + RING + count_squares(X) * LANES) * padded(X.n_dense + X.n_sparse)


cdef inline bint open_stage(Stage* stage, const Storage* X, double* memory, Py_ssize_t start) noexcept nogil:
    """Lay out zeroed `memory`. Say whether X needs a stage."""
    cdef int s
    stage.width, stage.n_squares = padded(X.n_dense + X.n_sparse), count_squares(X)
    stage.zeros, stage.rows, stage.written = memory, memory + stage.width, start
    for s in range(WINDOW):
        stage.first[s] = -LANES
    return stage_size(X) > 0


cdef own_void write_row_out(const Stage* stage, const Storage* X, Py_ssize_t i, double* out) noexcept nogil:
    cdef Storage own = X[0]
    cdef Span span = stored_span(&own, i)
    cdef Py_ssize_t k
    if own.n_sparse:
        memset(out, 0, stage.width * sizeof(double))
    if own.n_dense:
        pack_row(&own, i, stage.zeros, out)
    for k in range(span.start, span.stop):
        out[own.n_dense + index_at(&own.indices, k)] = value_at(&own, k)


cdef own_void turn_square(const Stage* stage, const Storage* X, Py_ssize_t s) noexcept nogil:
    cdef double* out = stage.rows + (RING + s * LANES) * stage.width
    pack_squares(X, stage.first[s], stage.zeros, out, stage.width, X.picks == NULL)


cdef inline bint write_square(Stage* stage, const Storage* X, Py_ssize_t i, Py_ssize_t s) noexcept nogil:
    """Put row i and its successors in square s, if that is where their turns will come. Say if so."""
    cdef Py_ssize_t row = stored_row(X, i) if X.picks else i - i % LANES
    cdef Py_ssize_t last = i + (LANES - 1) * WINDOW if X.picks else row + LANES - 1
    if last >= X.n_rows or not LANES - 1 <= stored_row(X, last) - row < RUN:
        return False
    stage.first[s] = row
    turn_square(stage, X, s)
    return True


cdef inline void fetch_staged(const Run* run, const Stage* stage, Py_ssize_t i) noexcept nogil:
    """Ask for rows some way past row i. In a shuffle of columns, the rows of a run share that work."""
    cdef const Storage* X = &run.X
    cdef const Strip* column
    cdef Py_ssize_t j, row
    if X.n_sparse:
        fetch_entries(run, i + RING)
        fetch_row(X, i + 2 * RING)
    elif stage.n_squares == WINDOW and i + WINDOW * RUN < X.n_rows:
        row = X.picks[i + WINDOW * RUN]
        j = <size_t>row % RUN
        row -= j
        while j < X.n_dense:
            column = &X.columns[j]
            prefetch_far(column.data + row * column.stride)
            prefetch_far(column.data + (row + RUN // 2) * column.stride)
            prefetch_far(column.data + (row + RUN - 1) * column.stride)
            j += RUN


cdef inline const double* staged_row(Stage* stage, const Storage* X, Py_ssize_t i) noexcept nogil:
    """Row i, which stays in place while the next few rows are asked for."""
    if stage.n_squares == 0:
        stage.written = max(stage.written, i)
        while stage.written < min(i + EARLY, X.n_rows):
            write_row_out(stage, X, stage.written, stage.rows + <size_t>stage.written % RING * stage.width)
            stage.written += 1
        return stage.rows + <size_t>i % RING * stage.width
    cdef Py_ssize_t row = stored_row(X, i), s = <size_t>i % WINDOW if X.picks else <size_t>i // LANES % 4
    if <size_t>(row - stage.first[s]) >= LANES and not write_square(stage, X, i, s):
        write_row_out(stage, X, i, stage.rows + <size_t>i % RING * stage.width)
        return stage.rows + <size_t>i % RING * stage.width
    return stage.rows + (RING + s * LANES + row - stage.first[s]) * stage.width
