# Stochastic gradient descent on any storage, at the cost of a row's non-zeros and the centred columns.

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
    cdef Py_ssize_t k, count = entries.count, n_centred = <Py_ssize_t>model.clock.n_centred
    cdef double* record
    if count == model.n_columns:
        return entries
    for k in range(entries.count):  # for a moment, a negative COUNT marks the stored columns
        entries.records[k][COUNT] = -entries.records[k][COUNT]
    for k in range(n_centred):
        record = model.records + model.centred[k] * model.record_size
        entries.records[count], entries.values[count] = record, 0
        count += record[COUNT] > 0
    for k in range(entries.count):
        entries.records[k][COUNT] = -entries.records[k][COUNT]
    entries.count = count
    store(entries.values + count, splat(0))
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
    if model.clock.n_centred:
        entries = list_centred(model, entries)
    if model.tallies:
        tally_entries(model, entries)
    elif model.clock.n_centred:
        for k in range(entries.count):
            entries.values[k] -= entries.records[k][CENTRE]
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
    for k in range(span.start, span.stop):
        prefetch(records + index_at(&indices, k) * size)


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


cdef own_void learn_listed_classes(Run* run, Py_ssize_t row, Entries entries) noexcept nogil:
    cdef Py_ssize_t e, k, n_classes = run.model.n_outputs
    cdef Pressure now = run.model.clock.now
    cdef vec pulls, threshold = splat(now.threshold)
    cdef double scaled, length = 0, mass = run.model.clock.mass
    cdef double* z = run.z
    memset(z, 0, padded(n_classes) * sizeof(double))
    for e in range(entries.count):
        scaled, k = entries.values[e] / (entries.records[e][STIFFNESS] + now.ridge), 0
        length += scaled * entries.values[e]
        while k < n_classes:
            pulls = load_first(entries.records[e] + PULLS + k, min(n_classes - k, <Py_ssize_t>LANES))
            store(z + k, load(z + k) + vec_soft(pulls, threshold) * scaled)
            k += LANES
    learn_classes(run, row, z, length)
    for e in range(entries.count):
        add_scaled(entries.records[e] + PULLS, entries.values[e], z, n_classes)
        add_scaled(entries.records[e] + PULLS + n_classes, entries.values[e] * mass, z, n_classes)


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
                learn_listed_classes(run, row, entries)
        if i + 1 < stop:  # while the slope is worked out
            fetch_ahead(run, i)
            list_stored(run, i + 1, &spare)
        if model.n_outputs == 1 and weight_at(run, row) != 0:
            push_entries(entries, pull, pull * mass)
        if not isfinite(run.loss):
            return
        entries, spare = spare, entries
