# Stochastic gradient descent on any storage, at the cost of a row's non-zeros and the centred columns.

cdef struct Entry:
    double* record
    double value  # x - centre


cdef struct Reading:  # a row, as far as it has been read
    Entry* end
    double product, length


cdef inline double dense_at(const Storage* X, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    cdef Strip row = X.rows
    if row.data == NULL:
        return number_at(&X.columns[j], stored_row(X, i))
    row.data, row.stride = row.data + stored_row(X, i) * row.stride, 4 if row.narrow else 8
    return number_at(&row, j)


cdef apart_double revise_listed(Model* model, double* record) noexcept nogil:
    """revise, keeping the list of centred columns complete."""
    cdef bint was_centred = record[CENTRE] != 0
    cdef double shift = revise(model, record, 1)
    if record[CENTRE] != 0 and not was_centred:
        model.centred[<Py_ssize_t>model.clock.n_centred] = (record - model.records) // model.record_size
        model.clock.n_centred += 1
    return shift


cdef inline Reading read_entry(
    Model* model, Reading reading, double* record, double x, Pressure now, bint tallies
) noexcept nogil:
    """Add one value to its column's statistics, and to the product for the first output."""
    cdef double value = x - record[CENTRE]
    if tallies:
        record[COUNT] += x != 0
        record[SUM] += value
        record[SQUARES] += value * value
        if record[SQUARES] > record[LIMIT]:
            value -= revise_listed(model, record)
    cdef double scaled = value / (record[STIFFNESS] + now.ridge)
    cdef double pull = soft(record[PULLS], now.threshold) if now.threshold else record[PULLS]
    reading.end[0] = Entry(record, value)
    return Reading(reading.end + 1, reading.product + pull * scaled, reading.length + value * scaled)


cdef inline Reading read_stored(Run* run, Py_ssize_t i, Entry* entries, bint tallies) noexcept nogil:
    cdef Model* model = &run.model
    cdef const Storage* X = &run.X
    cdef Pressure now = model.clock.now
    cdef Reading reading = Reading(entries, 0, 0)
    cdef Py_ssize_t k, size = model.record_size
    cdef double* records = model.records + X.n_dense * size
    cdef Strip values = X.values, indices = X.indices
    cdef Span span = nonzeros(X, i) if X.n_sparse else Span(0, 0)
    cdef double x
    for k in range(X.n_dense):
        x = dense_at(X, i, k)
        if x != 0:
            reading = read_entry(model, reading, model.records + k * size, x, now, tallies)
    for k in range(span.start, span.stop):
        x = number_at(&values, k)
        if x != 0:
            reading = read_entry(model, reading, records + index_at(&indices, k) * size, x, now, tallies)
    return reading


cdef inline Reading read_row(Run* run, Py_ssize_t i, Entry* entries) noexcept nogil:
    """List the columns where row i differs from the centre."""
    cdef Model* model = &run.model
    cdef Reading reading = read_stored(run, i, entries, True) if model.tallies else read_stored(run, i, entries, False)
    cdef Py_ssize_t k, kept = 0, n_stored = reading.end - entries
    cdef double* record
    model.clock.nonzeros += n_stored * model.tallies
    if model.clock.n_centred == 0:
        return reading
    for k in range(n_stored):  # a negative COUNT marks the columns that the row has
        entries[k].record[COUNT] = -entries[k].record[COUNT]
    for k in range(<Py_ssize_t>model.clock.n_centred):
        record = model.records + model.centred[k] * model.record_size
        if record[COUNT] > 0 and record[CENTRE] != 0:
            reading = read_entry(model, reading, record, 0, model.clock.now, model.tallies)
        model.centred[kept] = model.centred[k]
        kept += record[CENTRE] != 0
    for k in range(n_stored):
        entries[k].record[COUNT] = -entries[k].record[COUNT]
    model.clock.n_centred = kept
    return reading


cdef inline void fetch_ahead(const Run* run, Py_ssize_t i) noexcept nogil:
    """Each stage asks for what the next will follow: where a row starts, its entries, their records."""
    cdef const Storage* X = &run.X
    cdef Span span
    cdef Py_ssize_t k, size = run.model.record_size, index_size = 4 if X.indices.narrow else 8
    cdef const double* records = run.model.records + X.n_dense * size
    if i + 12 >= X.n_rows or X.n_sparse == 0:
        return
    prefetch(X.starts.data + stored_row(X, i + 12) * X.starts.stride)
    fetch_target(run, stored_row(X, i + 12))
    span = nonzeros(X, i + 6)
    fetch(X.indices.data + span.start * index_size, min(span.stop - span.start, 256) * index_size)
    fetch(X.values.data + span.start * X.values.stride, min(span.stop - span.start, 256) * X.values.stride)
    span = nonzeros(X, i + 2)
    for k in range(span.start, span.stop):
        prefetch(records + index_at(&X.indices, k) * size)


cdef void learn_listed_classes(Run* run, Py_ssize_t row, Entry* entries, Reading reading) noexcept nogil:
    cdef Py_ssize_t e, k = 0, n_classes = run.model.n_outputs, count = reading.end - entries
    cdef Pressure now = run.model.clock.now
    cdef vec sums, threshold = splat(now.threshold)
    cdef double* record
    cdef double scaled
    memset(run.z, 0, padded(n_classes) * sizeof(double))
    for e in range(count):
        record = entries[e].record
        scaled = entries[e].value / (record[STIFFNESS] + now.ridge)
        k = 0
        while k < n_classes:
            sums = vec_soft(load_first(record + PULLS + k, min(n_classes - k, <Py_ssize_t>LANES)), threshold)
            store(run.z + k, load(run.z + k) + sums * scaled)
            k += LANES
    cdef double mass = run.model.clock.mass
    learn_classes(run, row, run.z, reading.length)
    for e in range(count):
        add_scaled(entries[e].record + PULLS, entries[e].value, run.z, n_classes)
        add_scaled(entries[e].record + PULLS + n_classes, entries[e].value * mass, run.z, n_classes)


cdef flat_void learn_listed(Run* run, Py_ssize_t start, Py_ssize_t stop, Entry* entries) noexcept nogil:
    cdef Model* model = &run.model
    cdef Py_ssize_t i, row
    cdef Reading reading
    cdef Entry* entry
    cdef double pull, mass
    for i in range(start, stop):
        row = stored_row(&run.X, i)
        fetch_ahead(run, i)
        if weight_at(run, row) == 0:
            continue
        if model.clock.now.shrink < LEAST_SHRINK:
            absorb_shrink(model, model.records, model.record_size, 1)
        prepare_row(run, row)
        count_row(model)
        reading = read_row(run, i, entries)
        if model.n_outputs > 1:
            learn_listed_classes(run, row, entries, reading)
        else:
            entry, mass = entries, model.clock.mass
            pull = learn_single(run, row, reading.product, reading.length)
            while entry < reading.end:
                entry.record[PULLS] += pull * entry.value
                entry.record[PULLS + 1] += pull * mass * entry.value
                entry += 1
        if not isfinite(run.loss):
            return
