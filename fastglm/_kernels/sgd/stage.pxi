# The next few rows as contiguous numbers, where X lies by columns, or is sparse and narrow.
#
# Needs matrix/storage, sgd/rows, sgd/shuffle, sgd/state, simd/vectors.

cdef enum:
    STAGED = 32       # rows of a table that lies by columns are turned so many at a time, or a window of them
    SPREAD_OUT = 128  # columns, up to which the head reads a sparse row quicker once its zeros are written


cdef inline bint spreads_rows(const Model* model) noexcept nogil:
    return model.rule.adaptive and model.n_columns <= SPREAD_OUT and not model.counters.is_wide


cdef Scratch open_stage(Pass* run, Storage X, Py_ssize_t n_rows):
    """Let the pass read X. Return the memory of the stage, for the caller to keep."""
    run.X = X
    if X.n_sparse and spreads_rows(&run.model):
        run.X.n_dense, run.X.n_sparse, run.X.rows.data = X.n_dense + X.n_sparse, 0, NULL
    cdef Py_ssize_t width = padded(run.X.n_dense)
    cdef Py_ssize_t size = WINDOW * RUN if X.picks and X.columns else STAGED
    size, run.lead = min(size, n_rows, CACHED // (width + 1) + 1), min(64, 4 + 1024 // (width + 1))
    run.stage.X = X
    if run.X.rows.data:
        return None
    cdef Scratch memory = Scratch((size + 1) * width)
    run.stage = Stage(X, memory.data + width, memory.data, 0, 0, size, width)
    return memory


cdef inline bint is_spread(const Pass* run) noexcept nogil:
    return run.X.n_sparse < run.stage.X.n_sparse


cdef inline Py_ssize_t window_end(const int64_t* picks, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Where a large shuffle next starts new runs, if before `stop`."""
    cdef Py_ssize_t i
    for i in range(start + 1, stop):
        if picks[i] % RUN == 0 and picks[i - 1] % RUN:
            return i
    return stop


cdef own_void fill_stage(Pass* run, Py_ssize_t start) noexcept nogil:
    cdef Stage* stage = &run.stage
    cdef Py_ssize_t stop = min(start + stage.size, run.stop)
    if stage.X.picks and stage.X.columns:
        stop = window_end(stage.X.picks, start, stop)
    stage.start, stage.stop = start, stop
    if stage.X.columns:
        turn_dense(stage, &stage.X, start, stop)
    elif stage.X.n_dense:
        pack_rows(&stage.X, start, stop - start, stage.zeros, stage.rows, stage.width)
    if is_spread(run):
        spread_nonzeros(run, stage[0])


cdef inline void spread_nonzeros(const Pass* run, Stage stage) noexcept nogil:
    """Well before they are read: a vector that is loaded from fresh stores of single numbers would stall."""
    cdef const Storage* X = &stage.X
    cdef Py_ssize_t i, k
    cdef double* out = stage.rows
    cdef vec zero = in_register(splat(0))  # else the loop would become a call
    cdef Span span
    for i in range(stage.start, stage.stop):
        if i % PAGE_GROUP == 0 and X.picks:
            fetch_pages(run, i + LOSS_BATCH)
        if i + STAGED < X.n_rows:
            fetch_nonzeros(X, i + STAGED)
        for k in range(padded(X.n_dense) // LANES, stage.width // LANES):
            store(out + k * LANES, zero)
        span = nonzeros(X, i)
        for k in range(span.start, span.stop):
            out[X.n_dense + index_at(&X.indices, k)] += value_at(X, k)
        out += stage.width


cdef inline void turn_dense(Stage* stage, const Storage* X, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """A square at a time. In a large shuffle, successive stored rows come a turn apart."""
    cdef Py_ssize_t i, lane, lead, width = stage.width, gap = 1
    cdef char[WINDOW * RUN] done
    cdef bint is_square
    cdef double* out
    if X.picks:
        while start + gap < stop and X.picks[start + gap] != X.picks[start] + 1:
            gap += 1
    memset(done, 0, stop - start)
    for i in range(start, stop):
        if done[i - start]:
            continue
        out, is_square = stage.rows + (i - start) * width, i + (LANES - 1) * gap < stop
        for lane in range(LANES if is_square else 0):
            is_square &= stored_row(X, i + lane * gap) == stored_row(X, i) + lane
        if not is_square:
            pack_row(X, i, stage.zeros, out)
            continue
        lead = STREAM_LEAD
        if X.picks:  # to the square that will take this one's place
            lead = X.picks[min(i + stop - start, X.n_rows - 1)] - X.picks[i]
        pack_squares(X, stored_row(X, i), stage.zeros, out, gap * width, lead)
        for lane in range(LANES):
            done[i - start + lane * gap] = True


cdef inline Strip dense_row(Pass* run, Py_ssize_t i) noexcept nogil:
    """The dense part of row i, contiguous."""
    cdef const Storage* X = &run.X
    cdef Stage* stage = &run.stage
    if X.rows.data:
        return Strip(X.rows.data + stored_row(X, i) * X.rows.stride, 4 if X.rows.narrow else 8, X.rows.narrow)
    if X.n_dense and not stage.start <= i < stage.stop:
        fill_stage(run, i)
    return Strip(<const char*>(stage.rows + (i - stage.start) * padded(X.n_dense)), 8, False)
