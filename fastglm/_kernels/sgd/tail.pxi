# The tail's columns under the default rule, at the cost of a row's non-zeros.
#
# This is FTRL-Proximal (McMahan 2011) with a scale that has the units of x**2. It starts at the square of the
# column's first value, and then grows as AdaGrad's does, with the root of the count. Until two successive
# values agree, each one starts it again, so that a huge or a tiny first value is forgotten.
#
# Needs matrix/storage, sgd/head, sgd/losses, sgd/rows, sgd/state, simd/vectors.

cdef struct Entries:  # of one row, padded to whole vectors with zeros in a record of no column
    Py_ssize_t count, capacity
    vec products      # with the weights of a single output
    vec lengths       # the products with `scaled`
    double* padding   # that record
    double** records
    double* values
    double* scaled    # x / (scale + ridge), or 0 in the head's columns
    double* scales    # these two are as the records are to have them, but for the row's step
    double* sums
    double* rebase    # the share by which a sum grows with its scale, so that the weight stays


cdef enum:
    ENTRY_LINES = 7
    TAIL_GROWTH = 4  # the most times that one value can raise a scale, so that a huge one does not silence it
    AGREEMENT = 64   # two squares agree if neither is more times the other


cdef inline void open_entries(Entries* entries, double* memory, Py_ssize_t capacity) noexcept nogil:
    entries.capacity, entries.padding, entries.records = capacity, memory, <double**>memory + capacity
    entries.values, entries.scaled = memory + 2 * capacity, memory + 3 * capacity
    entries.scales, entries.sums = memory + 4 * capacity, memory + 5 * capacity
    entries.rebase = memory + 6 * capacity


cdef inline void copy_padded(double* out, const floating* x, Py_ssize_t count) noexcept nogil:
    """With zeros up to a whole vector."""
    cdef Py_ssize_t e = 0
    while e + LANES < count:
        store(out + e, in_register(load(x + e)))  # else the loop would become a call
        e += LANES
    if count:
        store(out + e, load_first(x + e, count - e))


ctypedef fused column_index:
    int32_t
    int64_t


cdef inline void list_records(
    double** out, double* first, Py_ssize_t size, const column_index* indices, Py_ssize_t n, Py_ssize_t most
) noexcept nogil:
    """Those of n indices, where `most` can be read."""
    cdef Py_ssize_t lane, e = 0
    while e < n and e + LANES <= most:
        for lane in range(LANES):
            out[e + lane] = first + indices[e + lane] * size
        e += LANES
    for e in range(e, n):
        out[e] = first + indices[e] * size


cdef inline void list_entries(
    const Pass* run, Entries* entries, Py_ssize_t i, Strip dense, Py_ssize_t first, double* raw, bint single
) noexcept nogil:
    """List the sparse part of row i, and the dense columns from `first` on. Those of the head go to `raw`."""
    cdef Span span = stored_span(&run.X, i)
    cdef Strip stored = run.X.values, indices = run.X.indices
    cdef Py_ssize_t j, count = span.stop - span.start, most = run.X.n_indices - span.start
    cdef Py_ssize_t size = 2 if single else run.model.column_stride
    cdef double** records = entries.records
    cdef double* values = entries.values
    cdef double* record = run.model.records + run.X.n_dense * size
    if stored.narrow:
        copy_padded(values, <const float*>stored.data + span.start, count)
    else:
        copy_padded(values, <const double*>stored.data + span.start, count)
    if indices.narrow:
        list_records(records, record, size, <const int32_t*>indices.data + span.start, count, most)
    else:
        list_records(records, record, size, <const int64_t*>indices.data + span.start, count, most)
    for j in range(first, run.X.n_dense):
        record = run.model.records + j * size
        if is_in_head(record):
            raw[place_in_head(record)] = number_at(&dense, j)
        else:
            records[count], values[count] = record, number_at(&dense, j)
            count += values[count] != 0
    if first < run.X.n_dense:  # else the zeros are there, and a load of part of a store would stall
        store(values + count, splat(0))
    record, entries.count = entries.padding, count
    for j in range(LANES):
        records[count + j] = record


cdef inline void rescale_record(const Model* model, double* record, double scale, double keep) noexcept nogil:
    """Change a column's scale, and keep a share of its weights."""
    cdef double weight, old = record[0]
    cdef Py_ssize_t k
    for k in range(model.n_outputs):
        record[0] = old
        weight = tail_weight(model.counters, record, k) * keep
        record[0] = scale
        set_tail_weight(model.counters, record, k, weight)


cdef apart_void restart_scales(
    Model* model, const Entries* entries, Py_ssize_t first, uint64_t lanes
) noexcept nogil:
    """Start the scales again from the values, in some lanes of a vector of entries."""
    cdef Counters* counters = model.counters
    cdef double new, ratio
    cdef double* record
    cdef Py_ssize_t e
    while lanes:
        e, lanes = first + lowest_bit(lanes), lanes & (lanes - 1)
        record, new = entries.records[e], entries.values[e] * entries.values[e] * counters.tail_unit
        new = min(max(new, NO_SCALE / 2), -TAG / 2)
        ratio = (fabs(record[0]) + counters.ridge) / (new + counters.ridge) if record[0] else 1
        rescale_record(model, record, -new, min(1.0, TAIL_GROWTH * sqrt(ratio)))  # as in the head


cdef inline void weigh_tail(
    Model* model, Entries* listed, double* raw, bint tallies, bint single
) noexcept nogil:
    """Multiply the listed entries by the tail, and put the head's in `raw`. The flags are constants."""
    cdef Entries entries = listed[0]
    cdef Counters* counters = model.counters
    cdef vec zero = splat(0), products = zero, lengths = zero, no_scale = splat(NO_SCALE)
    cdef vec largest = splat(-TAG / 2), x, field, scale, known, sums, square, weighs, most, doubt, scaled
    cdef double ridge = counters.ridge, unit = counters.tail_unit, threshold = counters.threshold
    cdef double faded = TAIL_GROWTH if model.rule.half_life < INFINITY else INFINITY
    cdef Py_ssize_t k, stop, e = 0, first = 0
    cdef uint64_t in_head
    while first < entries.count:
        in_head, stop = 0, min(entries.count, first + 64)
        while e < stop:
            gather_pairs(entries.records + e, &field, &sums)
            in_head |= lanes_less(field, splat(TAG * 0.75)) << (e & 63)
            x, scale = if_less(field, splat(TAG * 0.75), zero, load(entries.values + e)), magnitude(field)
            if tallies:  # a new column of a single output, which has no weight to keep, needs no branch
                square, known = x * x * unit, scale
                scale = if_less(known, no_scale, smaller(larger(square, no_scale * 0.5), largest), known)
                weighs = magnitude(sums) if single else splat(1)
                doubt = if_less(known, no_scale, weighs, -field - square * <double>AGREEMENT) * magnitude(x)
                most = (scale + ridge) * if_less(zero, field, splat(faded), splat(AGREEMENT))
                doubt = larger(doubt, square - most)
                if any_less(zero, doubt):
                    restart_scales(model, listed, e, lanes_less(zero, doubt))
                    gather_pairs(entries.records + e, &field, &sums)
                    known, scale = if_less(zero, doubt, zero, known), if_less(zero, doubt, -field, scale)
                lengths += square * 0.0  # NaN if it overflows
                field = if_less(zero, magnitude(x), if_less(known, no_scale, -scale, scale), field)
            else:
                x = if_less(zero, scale, x, x * 0.0)
            scaled = x / (scale + ridge)
            store(entries.scales + e, field)
            store(entries.sums + e, sums)
            if tallies or not single:
                store(entries.scaled + e, scaled)
            products += scaled * thresholded(sums, threshold)
            lengths += scaled * x
            e += LANES
        while in_head:
            k, in_head = first + lowest_bit(in_head), in_head & (in_head - 1)
            raw[place_in_head(entries.records[k])] = entries.values[k]
        first += 64
    listed.products, listed.lengths = products, lengths


cdef inline void grow_scales(Counters* counters, const Entries* listed) noexcept nogil:
    """Count the entries that have been weighed, and add them to the scales."""
    cdef Entries entries = listed[0]
    cdef vec nonzeros = splat(0), scaled, scale, share
    cdef double unit = counters.tail_unit, ridge = counters.ridge
    cdef Py_ssize_t e = 0
    while e < entries.count:
        scaled, scale = load(entries.scaled + e), load(entries.scales + e)
        share = scaled * (load(entries.values + e) * unit)
        share = smaller(smaller(share, splat(1)) * (share * (0.5 / STEADY_COUNT)), splat(TAIL_GROWTH - 1))
        scale += share * (scale + if_less(scale, splat(0), splat(-ridge), splat(ridge)))
        store(entries.scales + e, if_less(splat(0), share, larger(scale, splat(TAG / 2)), scale))
        store(entries.rebase + e, share)
        nonzeros, e = count_nonzero(nonzeros, scaled), e + LANES
    counters.nonzeros += total(nonzeros)


cdef inline void push_tail(const Entries* listed, vec push, double threshold, bint tallies) noexcept nogil:
    """Write the records of a single output, with `push` times x added to the gradient sums."""
    cdef Entries entries = listed[0]
    cdef Py_ssize_t e = 0
    cdef vec sums, step
    while e < entries.count:
        sums, step = load(entries.sums + e), load(entries.values + e) * push
        if tallies:
            step += (step + thresholded(sums, threshold)) * load(entries.rebase + e)
        store_pairs(entries.records + e, load(entries.scales + e), sums + step)
        e += LANES


cdef inline vec tail_products(const Model* model, const Entries* entries, Py_ssize_t k) noexcept nogil:
    """The entries times the weights of a vector of outputs from k."""
    cdef vec own, sums = splat(0), limit = splat(model.counters.threshold)
    cdef Py_ssize_t e, left = min(model.n_outputs - k, <Py_ssize_t>LANES)
    for e in range(entries.count):
        own = vec_soft(load_first(entries.records[e] + 1 + k, left), limit)
        sums += own * entries.scaled[e]
    return sums


cdef void push_tail_classes(
    const Model* model, const Entries* entries, const double* pushes, bint tallies
) noexcept nogil:
    """`push_tail` for several outputs."""
    cdef vec sums, step, threshold = splat(model.counters.threshold)
    cdef Py_ssize_t e, k, left
    cdef double* record
    for e in range(entries.count):
        record, k = entries.records[e], 0
        record[0] = entries.scales[e]
        while k < model.n_outputs and entries.scaled[e]:
            left = min(model.n_outputs - k, <Py_ssize_t>LANES)
            sums, step = load_first(record + 1 + k, left), load(pushes + k) * entries.values[e]
            if tallies:
                step += (step + vec_soft(sums, threshold)) * entries.rebase[e]
            store_first(record + 1 + k, sums + step, left)
            k += LANES
