# Stochastic gradient descent on any storage, at the cost of a row's non-zeros and the centred columns.
#
# Needs matrix/storage, sgd/centres, sgd/state, sgd/steps, simd/vectors.

cdef enum:
    FIRST_CACHE = 1 << 12  # so many numbers fit the first cache
    LAST_CACHE = 1 << 20
    QUEUE = 8              # the most rows that are listed at a time


cdef struct Entries:  # the columns where a row may differ from the centre, padded to whole vectors
    Py_ssize_t count
    double** records
    double* values  # x, and later x - centre


cdef struct Lists:
    Entries[QUEUE] queue     # row i is at i % QUEUE
    double* spare            # room for a number for each entry
    Py_ssize_t most_centred  # with more centred columns, a row might not fit
    Py_ssize_t n_due         # entries of the row last tallied that take columns past their limits
    double nonzeros          # how many of its values are not zero
    Centres centres
    double* idle[LANES]      # records of no column, for padding. They differ, so no store waits for another
    double[LANES][PULLS + 2] idle_records


cdef void* open_lists(Lists* lists, const Run* run, Span rows) noexcept nogil:
    """Make room for the entries of some rows. Return the memory to free, or NULL if there is none."""
    cdef Py_ssize_t k, longest = 0
    cdef Span span
    for k in range(rows.start, rows.stop if run.X.n_sparse else 0):
        span = nonzeros(&run.X, k)
        longest = max(longest, span.stop - span.start)
    longest += run.X.n_dense
    lists.most_centred = 2 * <Py_ssize_t>run.model.clock.n_centred + longest
    cdef Py_ssize_t room = padded(longest + lists.most_centred) + LANES
    cdef char* start = <char*>malloc((2 * QUEUE + 1) * room * sizeof(double) + CACHE_LINE)
    if start == NULL:
        return NULL
    cdef double* memory = <double*>(start + CACHE_LINE - <uintptr_t>start % CACHE_LINE)
    for k in range(QUEUE):
        lists.queue[k] = Entries(0, <double**>(memory + 2 * k * room), memory + (2 * k + 1) * room)
    lists.spare = memory + 2 * QUEUE * room
    memset(lists.idle_records, 0, sizeof(lists.idle_records))
    for k in range(LANES):
        lists.idle[k] = lists.idle_records[k]
    return start


cdef inline double dense_at(const Storage* X, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    cdef Strip row = X.rows
    if row.data == NULL:
        return number_at(&X.columns[j], stored_row(X, i))
    row.data, row.stride = row.data + stored_row(X, i) * row.stride, 4 if row.narrow else 8
    return number_at(&row, j)


cdef inline Span stored_span(const Storage* X, Py_ssize_t i) noexcept nogil:
    return nonzeros(X, i) if X.n_sparse else Span(0, 0)


cdef inline void end_list(const Lists* lists, Entries* entries, Py_ssize_t count) noexcept nogil:
    entries.count = count
    memcpy(entries.records + count, lists.idle, sizeof(lists.idle))
    store(entries.values + count, splat(0))


cdef inline void list_records(const Run* run, Span span, double** records) noexcept nogil:
    """The records of a sparse row, and perhaps of a few entries past its end."""
    cdef Py_ssize_t k = span.start, size = run.model.record_size
    cdef double* first = run.model.records + run.X.n_dense * size
    cdef Strip indices = run.X.indices
    if span.stop + LANES > run.X.n_indices or not indices.narrow:
        for k in range(span.start, span.stop):
            records[k - span.start] = first + index_at(&indices, k) * size
        return
    while k < span.stop:
        locate(records, first, <const int32_t*>indices.data + k, size)
        k, records = k + LANES, records + LANES


cdef inline void fetch_entries(const Run* run, Py_ssize_t i) noexcept nogil:
    """Each stage asks for what the next will follow: where a row starts, and then its entries."""
    cdef const Storage* X = &run.X
    if i + 96 >= X.n_rows or X.n_sparse == 0:
        return
    prefetch(X.starts.data + stored_row(X, i + 96) * X.starts.stride)
    fetch_target(run, stored_row(X, i + 96))
    cdef Span span = nonzeros(X, i + 16)
    cdef Py_ssize_t count = min(padded(span.stop - span.start), 512)  # whole vectors will be loaded
    fetch_far(X.indices.data + span.start * X.indices.stride, count * X.indices.stride)
    fetch_far(X.values.data + span.start * X.values.stride, count * X.values.stride)


cdef inline void fetch_records(const Model* model, Entries entries) noexcept nogil:
    cdef Py_ssize_t k = 0, lane, size = model.record_size
    while k < entries.count:
        for lane in range(LANES):
            prefetch(entries.records[k + lane])
        k += LANES
    for k in range(entries.count if size > 8 else 0):
        fetch(entries.records[k] + 8, min(size - 8, 48) * sizeof(double))


cdef own_void list_stored(const Run* run, Lists* lists, Py_ssize_t i) noexcept nogil:
    """List the values that X stores for row i, not yet centred."""
    cdef const Storage* X = &run.X
    cdef Entries* entries = &lists.queue[<size_t>i % QUEUE]
    cdef Py_ssize_t k, n_dense = X.n_dense
    cdef double* out = entries.values + n_dense
    cdef Strip values = X.values
    cdef Span span = stored_span(X, i)
    cdef Py_ssize_t count = span.stop - span.start
    for k in range(n_dense):
        entries.records[k] = run.model.records + k * run.model.record_size
        entries.values[k] = dense_at(X, i, k)
    list_records(run, span, entries.records + n_dense)
    k = 0
    while k < count:
        store(out + k, load_numbers(values.data, values.narrow, span.start + k, count - k))
        k += LANES
    end_list(lists, entries, n_dense + count)
    fetch_entries(run, i)


cdef own_void centre_entries(const Model* model, Lists* lists, Entries* entries) noexcept nogil:
    """Centre a row, and add an entry for each centred column that it does not store.

    For a moment the stored columns lose their centres, so that the others stand out.
    """
    cdef Py_ssize_t k = 0, lane, count = entries.count, size = model.record_size
    cdef Py_ssize_t n_centred = <Py_ssize_t>model.clock.n_centred
    cdef double** records = entries.records
    cdef double* values = entries.values
    cdef double* centres = lists.spare
    cdef double* record
    for k in range(n_centred):
        centres[k] = model.records[model.centred[k] * size + CENTRE]
    k = 0
    while k < count:
        store(values + k, load(values + k) - gather(records + k, CENTRE))
        for lane in range(LANES):
            records[k + lane][CENTRE] = 0
        k += LANES
    for k in range(n_centred):
        record = model.records + model.centred[k] * size
        records[count], values[count] = record, -centres[k]
        count += fabs(record[CENTRE]) > 0
        record[CENTRE] = centres[k]
    end_list(lists, entries, count)


cdef own_void revise_listed(Model* model, const Lists* lists, Entries entries) noexcept nogil:
    """Revise the columns that are due, and keep the list of centred columns."""
    cdef const Py_ssize_t* due = <Py_ssize_t*>lists.spare
    cdef Py_ssize_t k, kept = 0
    cdef Average average = average_of(model.clock)
    cdef bint was_centred, dropped = False
    cdef double* record
    for k in range(lists.n_due):
        record = entries.records[due[k]]
        was_centred = record[CENTRE] != 0
        revise(model, &average, record, 1, record, entries.values + due[k])
        dropped |= was_centred and record[CENTRE] == 0
        if record[CENTRE] != 0 and not was_centred:
            model.centred[<Py_ssize_t>model.clock.n_centred] = (record - model.records) // model.record_size
            model.clock.n_centred += 1
    if dropped:
        for k in range(<Py_ssize_t>model.clock.n_centred):
            model.centred[kept] = model.centred[k]
            kept += model.records[model.centred[k] * model.record_size + CENTRE] != 0
        model.clock.n_centred = kept


cdef own_void tally_entries(const Model* model, Lists* lists, Entries entries) noexcept nogil:
    """Add a centred row to the columns' statistics, and list the entries that take them past their limits."""
    cdef Py_ssize_t* due = <Py_ssize_t*>lists.spare
    cdef Py_ssize_t k = 0, lane, n_due = 0
    cdef vec values, present, nonzeros = splat(0)
    cdef double[LANES] counts
    cdef double value, squares
    cdef double* record
    while k < entries.count:
        values = load(entries.values + k)
        if model.clock.n_centred:
            values += gather(entries.records + k, CENTRE)
        present = count_nonzero(splat(0), values)
        nonzeros += present
        store(counts, present)
        for lane in range(LANES):
            record, value = entries.records[k + lane], entries.values[k + lane]
            record[COUNT] += counts[lane]
            record[SQUARES] = squares = record[SQUARES] + value * value
            record[SUM] += value
            due[n_due] = k + lane
            n_due += squares > record[LIMIT]
        k += LANES
    lists.n_due, lists.nonzeros = n_due, total(nonzeros)


cdef inline void prepare_entries(Run* run, Lists* lists, Py_ssize_t i) noexcept nogil:
    """Do as much for row i as does not depend on the pulls of the row before it."""
    cdef Entries* entries = &lists.queue[<size_t>i % QUEUE]
    if weight_at(run, stored_row(&run.X, i)) == 0:
        return
    if run.model.clock.n_centred > 0 and not lists.centres.carried:
        centre_entries(&run.model, lists, entries)
    if run.model.tallies:
        tally_entries(&run.model, lists, entries[0])


cdef inline double pull_of_entries(
    Run* run, Py_ssize_t row, Entries entries, Centres* centres
) noexcept nogil:
    """learn_single for a listed row, which is either centred or comes with `centres`."""
    cdef Pressure now = run.model.clock.now
    cdef vec values, scaled, pulls, products = splat(0), lengths = splat(0), overlaps = splat(0)
    cdef Py_ssize_t k = 0
    while k < entries.count:
        values, pulls = load(entries.values + k), gather(entries.records + k, PULLS)
        scaled = values / (gather(entries.records + k, STIFFNESS) + now.ridge)
        products += scaled * (pulls if centres else vec_soft(pulls, splat(now.threshold)))
        lengths += scaled * values
        if centres:
            overlaps += scaled * gather(entries.records + k, CENTRE)
        k += LANES
    cdef double product = total(products), length = total(lengths), overlap = total(overlaps)
    cdef double mass = run.model.clock.mass
    if centres:
        product -= centres.product + centres.pull * overlap
        length += centres.length - 2 * overlap
    cdef vec intercept = splat(run.model.intercepts[0])
    cdef double pull = first_lane(learn_single(run, row, splat(product), length, &intercept))
    run.model.intercepts[0] = first_lane(intercept)
    if centres:
        centres.product += pull * (overlap - centres.length)
        centres.pull += pull
        centres.lag += pull * mass
    return pull


cdef inline void push_entries(Entries entries, double pull, double lag) noexcept nogil:
    cdef Py_ssize_t k = 0, lane
    while k < entries.count:
        for lane in range(LANES):
            add_pair(entries.records[k + lane] + PULLS, pull, lag, entries.values[k + lane])
        k += LANES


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


cdef own_void learn_listed(Run* run, Lists* lists, Span* rows) noexcept nogil:
    """Take rows off the front of `rows` for as long as the lists have room.

    The rows to come are listed and prepared while this row's slope is worked out.
    """
    cdef Model* model = &run.model
    cdef Entries entries
    cdef Py_ssize_t i, row, start = rows.start, stop = rows.stop
    cdef double pull, mass
    cdef Py_ssize_t lead = max(run.rows_ahead, 1)
    for i in range(start, min(start + lead + 1, stop)):
        list_stored(run, lists, i)
    prepare_entries(run, lists, start)
    for i in range(start, stop):
        entries, row, pull, mass = lists.queue[<size_t>i % QUEUE], stored_row(&run.X, i), 0, 0
        if weight_at(run, row) != 0:
            if model.clock.now.shrink < LEAST_SHRINK:
                absorb_shrink(model, model.records, model.record_size, 1)
            if prepare_row(run, row):
                settle_centres(model, &lists.centres)
            count_row(model)
            if model.tallies:
                model.clock.nonzeros += lists.nonzeros
                if lists.n_due:
                    revise_listed(model, lists, entries)
                stop = i + 1 if model.clock.n_centred > lists.most_centred else stop
            mass = model.clock.mass
            if lists.centres.carried:
                pull = pull_of_entries(run, row, entries, &lists.centres)
            elif model.n_outputs == 1:
                pull = pull_of_entries(run, row, entries, NULL)
            else:
                learn_listed_classes(run, row, entries, lists.spare)
        if run.rows_ahead and i + lead < stop:
            fetch_records(model, lists.queue[<size_t>(i + lead) % QUEUE])
        if i + 1 < stop:
            prepare_entries(run, lists, i + 1)
        if i + lead + 1 < stop:
            list_stored(run, lists, i + lead + 1)
        if pull != 0:
            push_entries(entries, pull, pull * mass)
        if i + 1 == stop or not isfinite(run.loss):
            rows.start = i + 1
            return


cdef inline Py_ssize_t sparse_lead(const Run* run) noexcept nogil:
    """Rows between asking for records and using them: enough for a trip to memory, yet they stay in cache.

    It is 0 if asking would cost more than it saves. Waits for the last cache overlap along a long row.
    """
    cdef const Model* model = &run.model
    cdef Py_ssize_t length = run.X.n_indices // run.n_stored
    cdef bint overlap = length >= 64 and model.n_outputs == 1 and not model.tallies
    if model.n_columns * model.record_size < (LAST_CACHE if overlap else FIRST_CACHE):
        return 0
    return min(2 + 120 // (length + 1), QUEUE - 2)


cdef bint learn_sparse(Run* run, Span rows) noexcept nogil:
    """Say whether there was enough memory."""
    cdef Lists lists
    cdef void* memory
    run.rows_ahead = sparse_lead(run)
    lists.centres = Centres(can_carry_centres(&run.model), 0, 0, 0, 0)
    settle_centres(&run.model, &lists.centres)
    while rows.start < rows.stop and isfinite(run.loss):
        memory = open_lists(&lists, run, rows)
        if memory == NULL:
            return False
        learn_listed(run, &lists, &rows)
        free(memory)
    settle_centres(&run.model, &lists.centres)
    settle(run)
    return True
