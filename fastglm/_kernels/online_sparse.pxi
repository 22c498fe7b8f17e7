# Stochastic gradient descent on any storage, at the cost of a row's non-zeros and the centred columns.

cdef enum:
    CACHED = 65536  # records of fewer numbers than this, all told, need no prefetching


cdef struct Entries:  # the columns where a row may differ from the centre; the arrays have room for padding
    Py_ssize_t count
    double** records
    double* values  # x - centre


cdef inline double dense_at(const Storage* X, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    cdef Strip row = X.rows
    if row.data == NULL:
        return number_at(&X.columns[j], stored_row(X, i))
    row.data, row.stride = row.data + stored_row(X, i) * row.stride, 4 if row.narrow else 8
    return number_at(&row, j)


cdef inline void pad_records(const Model* model, double** records) noexcept nogil:
    cdef double* first = model.records
    cdef int lane
    for lane in range(LANES):
        records[lane] = first


cdef inline void copy_numbers(double* out, const floating* x, Py_ssize_t count) noexcept nogil:
    """Copy in whole vectors, so that zeros fill the last."""
    cdef Py_ssize_t k = 0
    while k < count:
        store(out + k, load_first(x + k, min(count - k, <Py_ssize_t>LANES)))
        k += LANES


cdef own_void list_stored(const Run* run, Py_ssize_t i, Entries* entries) noexcept nogil:
    """List the values that X stores for row i, not yet centred."""
    cdef const Storage* X = &run.X
    cdef Py_ssize_t k, size = run.model.record_size, n_dense = X.n_dense
    cdef double* first = run.model.records
    cdef double** records = entries.records
    cdef double* out = entries.values
    cdef Strip values = X.values, indices = X.indices
    cdef Span span = nonzeros(X, i) if X.n_sparse else Span(0, 0)
    cdef Py_ssize_t count = span.stop - span.start
    for k in range(n_dense):
        records[k], out[k] = first + k * size, dense_at(X, i, k)
    first, records, out = first + n_dense * size, records + n_dense, out + n_dense
    for k in range(count):
        records[k] = first + index_at(&indices, span.start + k) * size
    if n_dense or values.stride != (4 if values.narrow else 8):
        for k in range(count):
            out[k] = number_at(&values, span.start + k)
        store(out + count, splat(0))
    elif values.narrow:
        copy_numbers(out, <const float*>values.data + span.start, count)
    else:
        copy_numbers(out, <const double*>values.data + span.start, count)
    entries.count = n_dense + count
    pad_records(&run.model, records + count)


cdef Entries list_centred(const Model* model, Entries entries) noexcept nogil:
    """Add a zero for each centred column that the row does not store."""
    cdef Py_ssize_t k, count = entries.count, n_stored = count
    cdef Py_ssize_t n_centred = <Py_ssize_t>model.clock.n_centred
    cdef double* record
    if count == model.n_columns:
        return entries
    for k in range(entries.count):  # for a moment, a negative COUNT marks the stored columns
        entries.records[k][COUNT] = -entries.records[k][COUNT]
    for k in range(n_centred):
        record = model.records + model.centred[k] * model.record_size
        entries.records[count] = record
        count += record[COUNT] > 0
    for k in range(entries.count):
        entries.records[k][COUNT] = -entries.records[k][COUNT]
    entries.count = count
    for k in range((count - n_stored) // LANES + 2):
        store(entries.values + n_stored + k * LANES, splat(0))
    pad_records(model, entries.records + count)
    return entries


cdef apart_double revise_listed(Model* model, double* record) noexcept nogil:
    """revise, and keep the list of centred columns."""
    cdef bint was_centred = record[CENTRE] != 0
    cdef double shift = revise(model, record, 1)
    if record[CENTRE] != 0 and not was_centred:
        model.centred[<Py_ssize_t>model.clock.n_centred] = (record - model.records) // model.record_size
        model.clock.n_centred += 1
    return shift


cdef own_void tally_entries(Model* model, Entries entries) noexcept nogil:
    """Centre the row and add it to the columns' statistics."""
    cdef Py_ssize_t k, kept = 0
    cdef double value, present, nonzeros = 0
    cdef double* record
    for k in range(entries.count):
        record = entries.records[k]
        value, present = entries.values[k] - record[CENTRE], entries.values[k] != 0
        nonzeros += present
        record[COUNT] += present
        record[SUM] += value
        record[SQUARES] += value * value
        entries.values[k] = value - revise_listed(model, record) if record[SQUARES] > record[LIMIT] else value
    model.clock.nonzeros += nonzeros
    for k in range(<Py_ssize_t>model.clock.n_centred):
        model.centred[kept] = model.centred[k]
        kept += model.records[model.centred[k] * model.record_size + CENTRE] != 0
    model.clock.n_centred = kept


cdef inline Entries centre_entries(Model* model, Entries entries) noexcept nogil:
    cdef Py_ssize_t k
    cdef vec present, centres
    if model.clock.n_centred:
        entries = list_centred(model, entries)
    if model.tallies:
        tally_entries(model, entries)
    elif model.clock.n_centred:
        for k in range(padded(entries.count) // LANES):
            present = load_first(&ONES[0], min(entries.count - k * LANES, <Py_ssize_t>LANES))
            centres = gather(entries.records + k * LANES, CENTRE) * present
            store(entries.values + k * LANES, load(entries.values + k * LANES) - centres)
    return entries


cdef own_void fetch_ahead(const Run* run, Py_ssize_t i) noexcept nogil:
    """Each stage asks for what the next will follow: where a row starts, its entries, their records."""
    cdef const Storage* X = &run.X
    cdef Py_ssize_t k, count, size = run.model.record_size
    cdef const double* records = run.model.records + X.n_dense * size
    cdef Strip indices = X.indices
    if i + 96 >= X.n_rows or X.n_sparse == 0:
        return
    prefetch(X.starts.data + stored_row(X, i + 96) * X.starts.stride)
    fetch_target(run, stored_row(X, i + 96))
    cdef Span span = nonzeros(X, i + 48)
    count = min(span.stop - span.start, 256)
    fetch_far(indices.data + span.start * indices.stride, count * indices.stride)
    fetch_far(X.values.data + span.start * X.values.stride, count * X.values.stride)
    span = nonzeros(X, i + 4)
    if run.model.n_columns * size < CACHED:
        return
    for k in range(span.start, span.stop):
        prefetch(records + index_at(&indices, k) * size)
    for k in range(span.start, span.stop if size > 8 else 0):
        fetch(records + index_at(&indices, k) * size + 8, min(size - 8, 48) * sizeof(double))


cdef inline double pull_of_entries(Run* run, Py_ssize_t row, Entries entries) noexcept nogil:
    """learn_single for a listed row."""
    cdef Pressure now = run.model.clock.now
    cdef vec values, scaled, product = splat(0), length = splat(0)
    cdef Py_ssize_t k = 0
    while k < entries.count:
        values = load(entries.values + k)
        scaled = values / (gather(entries.records + k, STIFFNESS) + now.ridge)
        product += scaled * vec_soft(gather(entries.records + k, PULLS), splat(now.threshold))
        length += scaled * values
        k += LANES
    return learn_single(run, row, total(product), total(length), run.model.intercepts)


cdef inline void push_entries(Entries entries, double pull, double lag) noexcept nogil:
    cdef Py_ssize_t k
    cdef double value
    cdef double* record
    for k in range(entries.count):
        record, value = entries.records[k], entries.values[k]
        record[PULLS], record[PULLS + 1] = record[PULLS] + pull * value, record[PULLS + 1] + lag * value


cdef own_void learn_listed_classes(Run* run, Py_ssize_t row, Entries entries, double* scaled) noexcept nogil:
    """`scaled` is room for a number for each entry."""
    cdef Py_ssize_t e = 0, k = 0, lanes, n_classes = run.model.n_outputs
    cdef Pressure now = run.model.clock.now
    cdef vec sums, push, lag, length = splat(0), threshold = splat(now.threshold)
    cdef double mass = run.model.clock.mass
    cdef double* pulls
    while e < entries.count:
        store(scaled + e, load(entries.values + e) / (gather(entries.records + e, STIFFNESS) + now.ridge))
        length += load(scaled + e) * load(entries.values + e)
        e += LANES
    while k < n_classes:
        lanes, sums = min(n_classes - k, <Py_ssize_t>LANES), splat(0)
        for e in range(entries.count):
            sums += vec_soft(load_first(entries.records[e] + PULLS + k, lanes), threshold) * scaled[e]
        store(run.z + k, sums)
        k += LANES
    learn_classes(run, row, run.z, total(length))
    k = 0
    while k < n_classes:
        lanes, push = min(n_classes - k, <Py_ssize_t>LANES), load(run.z + k)
        for e in range(entries.count if total(magnitude(push)) != 0 else 0):
            pulls, sums = entries.records[e] + PULLS + k, push * entries.values[e]
            lag = load_first(pulls + n_classes, lanes) + sums * mass
            store_first(pulls, load_first(pulls, lanes) + sums, lanes)
            store_first(pulls + n_classes, lag, lanes)
        k += LANES


cdef flat_void learn_listed(
    Run* run, Py_ssize_t start, Py_ssize_t stop, Entries entries, Entries spare
) noexcept nogil:
    cdef Model* model = &run.model
    cdef Py_ssize_t i, row
    cdef double pull, mass
    list_stored(run, start, &entries)
    for i in range(start, stop):
        row, pull, mass = stored_row(&run.X, i), 0, 0
        if weight_at(run, row) != 0:
            if model.clock.now.shrink < LEAST_SHRINK:
                absorb_shrink(model, model.records, model.record_size, 1)
            prepare_row(run, row)
            count_row(model)
            entries, mass = centre_entries(model, entries), model.clock.mass
            if model.n_outputs == 1:
                pull = pull_of_entries(run, row, entries)
            else:
                learn_listed_classes(run, row, entries, spare.values)
        if i + 1 < stop:  # while the slope is worked out
            fetch_ahead(run, i)
            list_stored(run, i + 1, &spare)
        if pull != 0:
            push_entries(entries, pull, pull * mass)
        if not isfinite(run.loss):
            return
        entries, spare = spare, entries
