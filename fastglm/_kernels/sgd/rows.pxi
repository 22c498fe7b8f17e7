# One call's pass over some rows, and how it reads them.
#
# Needs matrix/storage, sgd/losses, sgd/shuffle, sgd/state, simd/vectors.

cdef enum:
    LOSS_BATCH = 128  # rows whose losses wait to be computed in vectors
    LONG_ROW = 2048   # columns, past which other rows would push the head out of the cache
    ALONG_ROW = 2048  # bytes between asking for part of such a row and reading it
    PAGE_GROUP = 64   # rows whose pages are asked for together
    ENTRIES_LEAD = 20, RECORDS_LEAD = 8  # rows between asking for these and reading them
    FETCHED = 8       # records at a time, even past a row's end: a loop that is shorter is easier to predict
    CACHED = 1 << 18  # records of more numbers than this are asked for ahead


cpdef enum:  # a pass over some rows is that of a stream, or an epoch
    ONLY_VISIT, FIRST_VISIT, FIRST_SHUFFLED_VISIT, LATER_VISIT


cdef struct LossBuffer:
    Py_ssize_t count
    double[LOSS_BATCH] z, y, weight


cdef struct Stage:  # rows `start` to `stop` of the dense part
    Storage X       # as it is stored. A pass may take its sparse part for dense too
    double* rows
    double* zeros
    Py_ssize_t start, stop, size, width


cdef struct Upcoming:  # the records of a later row that have yet to be asked for
    const double* records
    Strip indices
    Span span


cdef struct Pass:
    Model model
    Storage X
    const double* y
    const double* weights  # these two may be NULL
    const double* offsets
    Py_ssize_t stop
    Py_ssize_t lead        # rows between asking for a dense row and reading it
    int visit
    double loss            # not finite once the pass has failed
    Stage stage
    LossBuffer losses


cdef inline Span stored_span(const Storage* X, Py_ssize_t i) noexcept nogil:
    return nonzeros(X, i) if X.n_sparse else Span(0, 0)


cdef inline double dense_at(const Storage* X, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    cdef Strip row = X.rows
    if row.data == NULL:
        return number_at(&X.columns[j], stored_row(X, i))
    row.data, row.stride = row.data + stored_row(X, i) * row.stride, 4 if row.narrow else 8
    return number_at(&row, j)


cdef apart_void fetch_pages(const Pass* run, Py_ssize_t start) noexcept nogil:
    """Ask for the ends of a group of shuffled rows. Each new page stalls the processor, but these overlap."""
    cdef Storage X = run.stage.X
    cdef Py_ssize_t i, row, end
    for i in range(start, min(start + PAGE_GROUP, X.n_rows)):
        row = X.picks[i]
        prefetch_far(run.y + row)
        if run.weights:
            prefetch_far(run.weights + row)
        if X.rows.data:
            prefetch_far(X.rows.data + row * X.rows.stride + X.n_dense * (4 if X.rows.narrow else 8) - 1)
        if X.n_sparse:
            end = index_at(&X.starts, row + 1)
            prefetch_far(X.indices.data + end * X.indices.stride)
            prefetch_far(X.values.data + end * X.values.stride)


cdef inline void fetch_group(const Pass* run, Py_ssize_t i) noexcept nogil:
    if i % PAGE_GROUP == 0 and run.X.picks:
        fetch_pages(run, i + LOSS_BATCH)


cdef inline Upcoming upcoming_records(const Pass* run, Py_ssize_t i) noexcept nogil:
    """Those to ask for while row i is learned: none if the cache holds them all."""
    cdef const Storage* X = &run.X
    cdef Upcoming later = Upcoming(record_of(&run.model, X.n_dense), X.indices, Span(0, 0))
    if X.n_sparse and i + RECORDS_LEAD < X.n_rows and run.model.n_columns * run.model.record_size > CACHED:
        later.span = nonzeros(X, i + RECORDS_LEAD)
        later.span.stop = min(later.span.stop, X.n_indices - FETCHED)
    return later


cdef inline void fetch_records(Upcoming* later, Py_ssize_t size, int count) noexcept nogil:
    """Ask for the next few, if any are left. The count is a constant, up to FETCHED."""
    cdef Py_ssize_t lane, k = later.span.start
    if k >= later.span.stop:
        return
    later.span.start += count
    if later.indices.narrow:
        for lane in range(count):
            prefetch_to_write(later.records + (<const int32_t*>later.indices.data)[k + lane] * size)
    else:
        for lane in range(count):
            prefetch_to_write(later.records + (<const int64_t*>later.indices.data)[k + lane] * size)


cdef inline void fetch_ahead(const Pass* run, Py_ssize_t i) noexcept nogil:
    fetch_stages(run, i, upcoming_records(run, i))


cdef inline void fetch_stages(const Pass* run, Py_ssize_t i, Upcoming later) noexcept nogil:
    """Ask for later rows, a stage at a time: their pages, their numbers, and the records that are left."""
    cdef const Storage* X = &run.X
    fetch_group(run, i)
    if X.n_dense <= LONG_ROW:
        fetch_row(X, i + run.lead)
    if not X.n_sparse or i + ENTRIES_LEAD >= X.n_rows:
        return
    cdef Span span = nonzeros(X, i + ENTRIES_LEAD)
    cdef Py_ssize_t count = min(span.stop - span.start, LONG_ROW)
    fetch(X.indices.data + span.start * X.indices.stride, count * X.indices.stride)
    fetch(X.values.data + span.start * X.values.stride, count * X.values.stride)
    while later.span.start < later.span.stop:
        fetch_records(&later, run.model.column_stride, FETCHED)


cdef inline double weight_at(const Pass* run, Py_ssize_t row) noexcept nogil:
    return run.weights[row] if run.weights else 1


cdef inline double offset_at(const Pass* run, Py_ssize_t row, Py_ssize_t k) noexcept nogil:
    return run.offsets[row * run.model.n_outputs + k] if run.offsets else 0


cdef inline double target_of(const Rule* rule, double y) noexcept nogil:
    """The target of a model with one output."""
    return y + (1 - y) * target_of_others(&rule.loss) if rule.has_classes else y


cdef own_void add_losses(Pass* run) noexcept nogil:
    cdef LossBuffer* buffer = &run.losses
    cdef Py_ssize_t i
    cdef vec z, y, weight, loss, odds, losses = splat(0), excess = splat(0)
    cdef bint shares_log = run.model.rule.loss.family == BINOMIAL and not run.weights
    for i in range(buffer.count, padded(buffer.count)):  # copies of the last row that weigh nothing
        buffer.z[i], buffer.y[i], buffer.weight[i] = buffer.z[i - 1], buffer.y[i - 1], 0
    for i in range(padded(buffer.count) // LANES):
        z, y, weight = load(&buffer.z[i * LANES]), load(&buffer.y[i * LANES]), load(&buffer.weight[i * LANES])
        if shares_log:  # log(1 + a) + log(1 + b) = log(1 + (a + b + a b))
            loss, odds = larger(z * (1.0 - y * 2.0), splat(0)), vec_exp(-magnitude(z)) * weight
            excess += odds + excess * odds
        elif run.model.rule.loss.family == SOFTMAX:  # z is the sum of the odds
            loss = vec_log(z)
        else:
            loss = step_terms(&run.model.rule.loss, y, z, z).loss
        losses += loss * weight + z * 0.0  # NaN unless z is finite
    if shares_log:
        losses += vec_log1p(excess)
    run.loss += total(losses)
    buffer.count = 0


cdef inline void note_loss(Pass* run, double z, double y, double weight) noexcept nogil:
    cdef Py_ssize_t i = run.losses.count
    run.losses.z[i], run.losses.y[i], run.losses.weight[i] = z, y, weight
    run.losses.count = i + 1
    if i + 1 == LOSS_BATCH:
        add_losses(run)


cdef inline void note_class_loss(Pass* run, double* z, double label, double weight) noexcept nogil:
    """`note_loss` for several outputs. It may overwrite z."""
    if run.model.rule.loss.family == SOFTMAX:
        note_loss(run, write_odds(z, run.model.n_outputs, label), label, weight)
    else:
        run.loss += weight * class_loss(&run.model.rule.loss, z, run.model.n_outputs, label)
