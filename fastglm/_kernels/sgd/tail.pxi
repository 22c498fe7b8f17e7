# The tail's columns under the default rule, at the cost of a row's non-zeros.
#
# This is FTRL-Proximal (McMahan 2011) with a scale that has the units of x**2. It starts at the square of the
# column's first value, and then grows as AdaGrad's does, with the root of the count. A value far from the
# scale leaves it as it is. A run of them starts it again, once it outnumbers the values that agreed with the
# scale, or has LONGEST_RUN.
#
# Needs matrix/storage, sgd/head, sgd/losses, sgd/rows, sgd/state, simd/vectors.

cdef enum:
    ENTRY_LINES = 7
    FAR_ABOVE = 32   # a square of so many times the scale
    FAR_BELOW = 256  # and the inverse. Only a young column's scale has not yet grown past its squares
    FADED = 4        # for FAR_ABOVE under a half-life, where one such square starts the scale again


cdef struct Entries:  # of one row, padded to whole vectors with zeros in a record of no column
    Py_ssize_t count, capacity
    vec products      # with the weights of a single output
    vec lengths       # the products with `scaled`
    vec nonzeros, length_sums  # of the rows that have yet to be counted
    double* padding   # that record
    double** records
    double* values
    double* scaled    # x / (scale + ridge), or 0 in the head's columns
    double* scales    # these two are as the records are to have them, but for the row's step
    double* sums
    double* rebase    # x, unless it is far; then the share by which a sum grows with its scale


cdef inline void open_entries(Entries* entries, double* memory, Py_ssize_t room) noexcept nogil:
    entries.capacity, entries.padding, entries.records = room, memory, <double**>memory + room
    entries.values, entries.scaled, entries.scales = memory + 2 * room, memory + 3 * room, memory + 4 * room
    entries.sums, entries.rebase = memory + 5 * room, memory + 6 * room
    entries.nonzeros = entries.length_sums = splat(0)


cdef inline void clear_entries(Entries* entries) noexcept nogil:
    entries.count, entries.products, entries.lengths = 0, splat(0), splat(0)


cdef inline void add_to_counters(Entries* entries, Counters* counters) noexcept nogil:
    counters.nonzeros += total(entries.nonzeros)
    counters.tail_length_sum += total(entries.length_sums)
    entries.nonzeros = entries.length_sums = splat(0)


cdef inline void copy_padded(double* out, const floating* x, Py_ssize_t count) noexcept nogil:
    """With zeros up to a whole vector."""
    cdef Py_ssize_t e = 0
    while e + LANES < count:
        store(out + e, in_register(load(x + e)))  # else the loop would become a call
        e += LANES
    if count:
        store(out + e, load_first(x + e, count - e))


cdef inline void list_records(
    double** out, double* first, Py_ssize_t size, const integer* indices, Py_ssize_t n, Py_ssize_t most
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
    const Model* model, const Storage* X, Entries* entries, Span span, Strip dense, Py_ssize_t first,
    double* raw, Py_ssize_t size,
) noexcept nogil:
    """List a span of the sparse part, and the dense columns from `first` on, but for the head's."""
    cdef Py_ssize_t j, count = span.stop - span.start, most = X.n_indices - span.start
    cdef double** records = entries.records
    cdef double* values = entries.values
    cdef double* record = model.records + X.n_dense * size
    if X.indices.narrow:
        list_records(records, record, size, <const int32_t*>X.indices.data + span.start, count, most)
    else:
        list_records(records, record, size, <const int64_t*>X.indices.data + span.start, count, most)
    if X.values.narrow:
        copy_padded(values, <const float*>X.values.data + span.start, count)
    else:
        copy_padded(values, <const double*>X.values.data + span.start, count)
    for j in range(first, X.n_dense):
        record = model.records + j * size
        if is_in_head(record):
            raw[place_in_head(record)] = number_at(&dense, j)
        else:
            records[count], values[count] = record, number_at(&dense, j)
            count += values[count] != 0
    if first < X.n_dense:  # else the zeros are there, and a load of part of a store would stall
        store(values + count, splat(0))
    entries.count = count
    for j in range(LANES):
        records[count + j] = entries.padding


cdef inline vec young(vec scale) noexcept nogil:
    """With a count of 1."""
    return from_bits(as_bits(scale) & ~SCALE_NOTES | 1)


cdef inline vec if_young(vec scale) noexcept nogil:
    """Else 0. As an exponent, the six bits of the count make a number that is positive or 0."""
    return if_less(splat(0), from_bits((as_bits(scale) & (SETTLED - 1)) << 52), scale, splat(0))


cdef apart_void meet_far_values(Model* model, double** records, vec squares, uint64_t lanes) noexcept nogil:
    """In some lanes, lengthen the run of far values, or start the scale again from this one."""
    cdef Counters* counters = model.counters
    cdef double old, new, weight, keep
    cdef double* record
    cdef uint64_t run, count
    cdef Py_ssize_t k, lane
    while lanes:
        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
        record, new = records[lane], noted(first_lane(splat_lane(squares, lane)), 2)
        old = record[0]
        run, count = (bits_of(old) & SCALE_NOTES) // SETTLED + 1, bits_of(old) % SETTLED or SETTLED
        if old >= NO_SCALE and run < min(count - 1, LONGEST_RUN):
            if new < old or model.rule.half_life == INFINITY:
                record[0] = noted(old, run * SETTLED + count % SETTLED)
                continue
        keep = min(1.0, sqrt(LONGEST_RUN * (old + counters.ridge) / (new + counters.ridge))) if old else 1
        for k in range(model.n_outputs):  # as in the head
            record[0] = old
            weight, record[0] = tail_weight(counters, record, k) * keep, new
            set_tail_weight(counters, record, k, weight)


cdef inline void weigh_tail(
    Model* model, Entries* listed, double* raw, Upcoming* later, bint tallies, bint single
) noexcept nogil:
    """Multiply the listed entries by the tail, and put the head's in `raw`. The flags are constants.

    Requests for `later` records are spread among the products, since in a burst each waits for the last.
    """
    cdef Entries entries = listed[0]  # no store can change a copy
    cdef Counters counters = model.counters[0]
    cdef vec zero = splat(0), products = zero, lengths = zero, x, field, sums, scale, square, far, scaled
    cdef double above = FADED if model.rule.half_life < INFINITY else FAR_ABOVE
    cdef double half_no_scale = NO_SCALE / 2
    cdef Py_ssize_t k, stop, e = 0, first = 0
    cdef uint64_t in_head
    while first < entries.count:
        in_head, stop = 0, min(entries.count, first + 64)
        while e < stop:
            gather_pairs(entries.records + e, &field, &sums)
            in_head |= lanes_less(field, zero) << (e & 63)
            if single:
                fetch_records(later, 2, LANES)
            x, scale = load(entries.values + e), field
            if tallies:
                x = if_less(field, zero, zero, x)
                square = x * counters.tail_unit * x + half_no_scale
                scale = if_less(zero, field, field, young(square))
                far = if_young(field) - square * <double>FAR_BELOW
                far = larger(far, square - (field + counters.ridge) * above)
                far = if_less(zero, field, far, magnitude(sums) if single else splat(1))  # weights to keep
                far = if_less(zero, magnitude(x), far, zero)
                store(entries.rebase + e, x)
                if any_less(zero, far):
                    meet_far_values(model, entries.records + e, square, lanes_less(zero, far))
                    gather_pairs(entries.records + e, &field, &sums)
                    scale = if_less(zero, far, field, scale)
                    store(entries.rebase + e, if_less(zero, far, zero, x))
                lengths += square * 0.0  # NaN if it overflows
                field = if_less(zero, magnitude(x), scale, field)
            else:
                x = if_less(zero, field, x, x * 0.0)
            scaled = x / (scale + counters.ridge)
            store(entries.scales + e, field)
            store(entries.sums + e, sums)
            if tallies or not single:
                store(entries.scaled + e, scaled)
            products += scaled * thresholded(sums, counters.threshold)
            lengths += scaled * x
            e += LANES
        while in_head:
            k, in_head = first + lowest_bit(in_head), in_head & (in_head - 1)
            raw[place_in_head(entries.scales + k)] += entries.values[k]
        first += 64
    listed.products, listed.lengths, listed.length_sums = products, lengths, entries.length_sums + lengths


cdef inline void grow_scales(const Counters* counters, Entries* entries) noexcept nogil:
    """Count the entries that have been weighed, and add them to the scales."""
    cdef vec zero = splat(0), x, old, scale, share
    cdef vec_bits count
    cdef double unit = counters.tail_unit, ridge = counters.ridge
    cdef Py_ssize_t e = 0
    while e < entries.count:
        x, old = load(entries.rebase + e), load(entries.scales + e)
        share = load(entries.scaled + e) * (x * unit)
        share = smaller(share, splat(1)) * (share * (0.5 / STEADY_COUNT))
        count = as_bits(old) & (SETTLED - 1)
        count = (count + (count + (SETTLED - 1)) // SETTLED) & (SETTLED - 1)
        scale = from_bits(as_bits(old + share * (old + ridge)) & ~SCALE_NOTES | count)
        store(entries.scales + e, if_less(zero, magnitude(x), scale, old))
        store(entries.rebase + e, share)
        entries.nonzeros, e = count_nonzero(entries.nonzeros, x), e + LANES


cdef inline void push_tail(const Entries* entries, vec push, double threshold, bint tallies) noexcept nogil:
    """Write the records of a single output, with `push` times x added to the gradient sums.

    They go from the last to the first, so that a repeated column's first entry overwrites its zeros.
    """
    cdef Py_ssize_t e = padded(entries.count)
    cdef vec sums, x
    while e:
        e -= LANES
        sums, x = load(entries.sums + e), load(entries.values + e)
        if tallies:
            sums += thresholded(sums, threshold) * load(entries.rebase + e)
            x += x * load(entries.rebase + e)
        store_pairs(entries.records + e, load(entries.scales + e), sums + x * push)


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
    for e in range(entries.count - 1, -1, -1):
        record, k = entries.records[e], 0
        record[0] = entries.scales[e]
        while k < model.n_outputs and entries.scaled[e]:
            left = min(model.n_outputs - k, <Py_ssize_t>LANES)
            sums, step = load_first(record + 1 + k, left), load(pushes + k) * entries.values[e]
            if tallies:
                step += (step + vec_soft(sums, threshold)) * entries.rebase[e]
            store_first(record + 1 + k, sums + step, left)
            k += LANES
