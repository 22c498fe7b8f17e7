# The tail's columns under the default rule, at the cost of a row's non-zeros.
#
# This is FTRL-Proximal (McMahan 2011) with a scale that has the units of x**2. It starts at the square of the
# column's first value, and then grows as AdaGrad's does, with the root of the count.
#
# Needs matrix/storage, sgd/head, sgd/losses, sgd/rows, sgd/state, simd/vectors.

cdef struct Entries:  # of one row. Whole vectors can be read, and the padding names columns of the rows
    Py_ssize_t count, capacity
    double product, length  # with the weights of a single output; with `scaled`
    double* records         # that of index 0
    const int32_t* indices  # these two lie in X where it suits, and else in `copies`
    const double* values
    double* copies
    uint64_t* in_head       # a bit for each entry
    double* scaled          # x / (scale + ridge), for several outputs
    double* growth          # what the row adds to the scale
    double* rebase          # that over (scale + ridge): the share by which sums must grow to keep the weights
    double* sums            # of a single output, thresholded


cdef enum:
    ENTRY_LINES = 7
    TAIL_GROWTH = 4  # the most times that one value can raise a scale, so that a huge one does not silence it


cdef inline void open_entries(Entries* entries, double* memory, Py_ssize_t capacity) noexcept nogil:
    entries.capacity, entries.copies, entries.in_head = capacity, memory, <uint64_t*>memory + 2 * capacity
    entries.scaled, entries.growth = memory + 3 * capacity, memory + 4 * capacity
    entries.rebase, entries.sums = memory + 5 * capacity, memory + 6 * capacity


cdef inline void list_entries(
    const Pass* run, Entries* entries, const Strip* dense, Py_ssize_t first, Span span
) noexcept nogil:
    """List the non-zeros of the dense columns from `first` on, and then the sparse part."""
    cdef const Storage* X = &run.X
    cdef Py_ssize_t k, count = 0, length = span.stop - span.start
    cdef double* values = entries.copies
    cdef vec x
    cdef int32_t* indices = <int32_t*>(values + entries.capacity)
    for k in range(first, X.n_dense):
        indices[count], values[count] = k - X.n_dense, number_at(dense, k)
        count += values[count] != 0
    entries.records, entries.count = record_of(&run.model, X.n_dense), count + length
    entries.indices, entries.values = indices, values
    cdef bint is_inside = count == 0 and span.stop + LANES <= X.n_indices
    if is_inside and X.indices.narrow:
        entries.indices = <const int32_t*>X.indices.data + span.start
    else:
        if X.indices.narrow:
            memcpy(indices + count, <const int32_t*>X.indices.data + span.start, length * sizeof(int32_t))
        else:
            for k in range(length):
                indices[count + k] = (<const int64_t*>X.indices.data)[span.start + k]
        for k in range(LANES):
            indices[entries.count + k] = indices[k]
    if is_inside and not X.values.narrow:
        entries.values = <const double*>X.values.data + span.start
    else:
        k = 0
        while k < length:
            x = load_numbers(X.values.data, X.values.narrow, span.start + k, length - k)
            store(values + count + k, x)
            k += LANES


cdef inline double* record_at(const Model* model, const Entries* entries, Py_ssize_t e) noexcept nogil:
    return entries.records + entries.indices[e] * model.column_stride


cdef inline vec values_from(const Entries* entries, Py_ssize_t e) noexcept nogil:
    return first_lanes(load(entries.values + e), entries.count - e)


cdef inline void rescale_record(const Model* model, double* record, double scale, double keep) noexcept nogil:
    """Change a column's scale, and keep a share of its weights."""
    cdef double weight, old = record[0]
    cdef Py_ssize_t k
    for k in range(model.n_outputs):
        record[0] = old
        weight = tail_weight(model.counters, record, k) * keep
        record[0] = scale
        set_tail_weight(model.counters, record, k, weight)


cdef apart_void raise_scales(Model* model, const Entries* entries, Py_ssize_t first) noexcept nogil:
    """Raise the scales of a vector of columns that have none yet, or whose scale a half-life has faded."""
    cdef Counters* counters = model.counters
    cdef double old, new, ratio
    cdef double* record
    cdef Py_ssize_t e
    for e in range(first, min(first + LANES, entries.count)):
        record, new = record_at(model, entries, e), entries.values[e] * entries.values[e] * counters.tail_unit
        old = record[0]
        if old == 0 or (0 < old < new / TAIL_GROWTH and model.rule.half_life < INFINITY):
            ratio = (old + counters.ridge) / (new + counters.ridge) if old else 1
            rescale_record(model, record, new, min(1.0, TAIL_GROWTH * sqrt(ratio)))  # weights fade too


cdef inline void weigh_tail(Model* model, Entries* listed, bint tallies, bint single) noexcept nogil:
    """Work out the rest of the listed entries. `single` is a constant."""
    cdef Entries entries = listed[0]
    cdef Counters* counters = model.counters
    cdef vec zero = splat(0), products = zero, lengths = zero, nonzeros = zero, first = zero
    cdef vec x, scale, sums, rate, growth, least = zero, threshold = splat(counters.threshold)
    cdef double ridge = counters.ridge, unit = counters.tail_unit
    cdef bint fades = model.rule.half_life < INFINITY, thresholds = counters.threshold > 0
    cdef Py_ssize_t e = 0, size = 2 if single else model.column_stride
    cdef uint64_t in_head = 0
    while e < entries.count:
        x = values_from(&entries, e)
        gather_pairs(entries.records, entries.indices + e, size, &scale, &sums)
        if tallies:  # a new column of a single output, which has no weight to keep, needs no branch
            least = x * x * unit
            first = if_less(zero, magnitude(scale), zero, least)
            if any_less(zero, first * magnitude(sums) if single else first) or (
                fades and any_less(magnitude(scale) * <double>TAIL_GROWTH, least)
            ):
                raise_scales(model, listed, e)
                gather_pairs(entries.records, entries.indices + e, size, &scale, &sums)
                first = zero
            scale += first
        in_head = (in_head if e & 63 else 0) | lanes_less(scale, zero) << (e & 63)
        entries.in_head[e >> 6] = in_head
        rate = if_less(zero, scale, reciprocal(scale + ridge), zero)
        if thresholds:
            sums = vec_soft(sums, threshold)
        products += x * sums * rate
        lengths += x * x * rate
        if not single:
            store(entries.scaled + e, x * rate)
        if tallies or not single:
            nonzeros = count_nonzero(nonzeros, x * rate)
            growth = least * smaller(least * rate, splat(1)) * (0.5 / STEADY_COUNT)
            growth = smaller(growth, magnitude(scale) * (TAIL_GROWTH - 1.0))
            store(entries.growth + e, growth + first)
            store(entries.rebase + e, growth * rate)
            store(entries.sums + e, sums)
        e += LANES
    if tallies:
        counters.nonzeros += total(nonzeros)
    listed.product, listed.length = total(products), total(lengths)


cdef inline void pick_head(const Model* model, const Entries* entries, double* raw) noexcept nogil:
    """Put the entries that belong to the head in their places."""
    cdef Py_ssize_t e, word
    cdef uint64_t bits
    for word in range((entries.count + 63) >> 6):
        bits = entries.in_head[word]
        while bits and (e := 64 * word + lowest_bit(bits)) < entries.count:
            raw[place_in_head(record_at(model, entries, e))] = entries.values[e]
            bits &= bits - 1


cdef inline void push_tail(const Entries* listed, double push, bint tallies) noexcept nogil:
    """Add `push` times x to the gradient sums of a single output, and let the scales grow."""
    cdef Entries entries = listed[0]
    cdef Py_ssize_t e = 0
    cdef vec sums, growth = splat(0)
    while e < entries.count:
        sums = values_from(&entries, e) * push
        if tallies:
            sums += (sums + load(entries.sums + e)) * load(entries.rebase + e)
            growth = load(entries.growth + e)
        scatter_add(entries.records, entries.indices + e, 2, growth, sums)
        e += LANES


cdef inline vec tail_products(const Model* model, const Entries* entries, Py_ssize_t k) noexcept nogil:
    """The entries times the weights of a vector of outputs from k."""
    cdef vec sums = splat(0), limit = splat(model.counters.threshold)
    cdef Py_ssize_t e, left = min(model.n_outputs - k, <Py_ssize_t>LANES)
    for e in range(entries.count):
        sums += entries.scaled[e] * vec_soft(load_first(record_at(model, entries, e) + 1 + k, left), limit)
    return sums


cdef void push_tail_classes(const Model* model, const Entries* entries, const double* pushes) noexcept nogil:
    """`push_tail` for several outputs."""
    cdef vec sums, step, threshold = splat(model.counters.threshold)
    cdef Py_ssize_t e, k, left
    cdef double* record
    for e in range(entries.count):
        record, k = record_at(model, entries, e), 0
        record[0] += entries.growth[e]
        while k < model.n_outputs and entries.scaled[e]:
            left = min(model.n_outputs - k, <Py_ssize_t>LANES)
            sums, step = load_first(record + 1 + k, left), load(pushes + k) * entries.values[e]
            step += (step + vec_soft(sums, threshold)) * entries.rebase[e]
            store_first(record + 1 + k, sums + step, left)
            k += LANES


def loosen_tail(state, double factor):
    """Divide the tail's scales by `factor`, and keep its weights."""
    cdef Model model = open_model(state)
    cdef Py_ssize_t j
    for j in range(model.n_columns):
        if record_of(&model, j)[0] > 0:
            rescale_record(&model, record_of(&model, j), record_of(&model, j)[0] / factor, 1)
