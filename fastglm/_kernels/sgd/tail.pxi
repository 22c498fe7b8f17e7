# The tail's columns under the default rule, at the cost of a row's non-zeros.
#
# This is FTRL-Proximal (McMahan 2011) with a scale that has the units of x**2. It starts at the square of the
# column's first value, and then grows as AdaGrad's does, with the root of the count. A value far from the
# scale leaves it as it is. A run of them starts it again, once it outnumbers the values that agreed with the
# scale, or has LONGEST_RUN.
#
# Needs matrix/storage, sgd/head, sgd/losses, sgd/rows, sgd/state, simd/vectors.

cdef enum:
    ENTRY_LINES = 6
    FAR_ABOVE = 32   # a square of so many times the scale
    FAR_BELOW = 256  # and the inverse. Only a young column's scale has not yet grown past its squares
    FADED = 4        # for FAR_ABOVE under a half-life, where one such square starts the scale again


cdef struct Entries:  # of one row, in whole vectors. Where a column comes again it has a zero
    Py_ssize_t count, capacity
    vec products       # with the weights of a single output
    vec lengths        # the products with `scaled`
    vec nonzeros, length_sums  # of the rows that have yet to be counted
    double** records
    double* values     # times 1 + rebase
    double* scaled     # x / (scale + ridge), or 0 in the head's columns
    double* scales     # these two are as the records are to have them, but for the row's step
    double* sums
    double* rebase     # the share by which a sum grows with its scale, so that the weight stays
    int32_t* counting  # 0, 1, 2 and so on: the columns of the dense part


cdef struct Part:  # the dense or the sparse entries of a row
    double* records  # those of its first column
    Strip columns, values
    Span span


cdef struct Weighed:  # a vector of entries, with the names that `Entries` has
    vec scales, sums, scaled, rebase


cdef double[16] ZEROS_THEN_ONES = [0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1]


cdef inline void open_entries(Entries* entries, double* memory, Py_ssize_t room, int n_dense) noexcept nogil:
    """`memory` has ENTRY_LINES of `room` numbers, and one more for each dense column."""
    cdef int j
    entries.capacity, entries.records = room, <double**>memory
    entries.nonzeros = entries.length_sums = splat(0)
    entries.values, entries.scaled, entries.scales = memory + room, memory + 2 * room, memory + 3 * room
    entries.sums, entries.rebase = memory + 4 * room, memory + 5 * room
    entries.counting = <int32_t*>(memory + ENTRY_LINES * room)
    for j in range(n_dense):
        entries.counting[j] = j


cdef inline void clear_entries(Entries* entries) noexcept nogil:
    entries.count, entries.products, entries.lengths = 0, splat(0), splat(0)


cdef inline void add_to_counters(Entries* entries, Counters* counters) noexcept nogil:
    counters.nonzeros += total(entries.nonzeros)
    counters.tail_length_sum += total(entries.length_sums)
    entries.nonzeros = entries.length_sums = splat(0)


cdef inline vec list_vector(double** records, Part part, Py_ssize_t e, Py_ssize_t size) noexcept nogil:
    """Write the records of a vector of entries from e, and return their values.

    The last vector is filled with zeros in columns that the row has anyway.
    """
    cdef Py_ssize_t lane, left = part.span.stop - e, start = part.span.stop - LANES
    if start < part.span.start:
        for lane in range(LANES):
            records[lane] = part.records + index_at(&part.columns, e + lane * (lane < left)) * size
        return load_numbers(part.values.data, part.values.narrow, e, left)
    start = min(start, e)
    if part.columns.narrow:
        for lane in range(LANES):
            records[lane] = part.records + (<const int32_t*>part.columns.data)[start + lane] * size
    else:
        for lane in range(LANES):
            records[lane] = part.records + (<const int64_t*>part.columns.data)[start + lane] * size
    cdef vec values = load_numbers(part.values.data, part.values.narrow, start, LANES)
    return if_less(splat(0), load(&ZEROS_THEN_ONES[8 + start - e]), values, splat(0)) if start < e else values


cdef inline vec young(vec scale) noexcept nogil:
    """With a count of 1."""
    return from_bits(as_bits(scale) & ~SCALE_NOTES | 1)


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


cdef inline Weighed weigh_first_time(
    Model* model, const Counters* counters, double** records, Weighed old, vec x, bint single
) noexcept nogil:
    """Add x, which is zero in the head's columns, to the scales."""
    cdef double ridge = counters.ridge, unit = counters.tail_unit
    cdef double above = FADED if counters.gain > 1 else FAR_ABOVE
    cdef vec zero = splat(0), agreeing = magnitude(x), square = x * unit * x + 0.5e-300
    cdef vec scale = if_less(zero, old.scales, old.scales, young(square))
    cdef vec_bits count = as_bits(scale) & (SETTLED - 1)
    cdef vec_bits is_young = (count + (SETTLED - 1)) // SETTLED
    cdef vec far = from_bits(as_bits(scale) & -is_young) - square * <double>FAR_BELOW
    far = larger(far, square - (scale + ridge) * above)
    far = if_less(zero, old.scales, far, magnitude(old.sums) if single else splat(1))  # weights with no scale
    far = if_less(zero, agreeing, far, zero)
    cdef vec scaled = x / (scale + ridge) + square * 0.0  # NaN if it overflows
    if any_less(zero, far):
        meet_far_values(model, records, square, lanes_less(zero, far))
        gather_pairs(records, &old.scales, &old.sums)
        scaled = if_less(zero, far, x / (old.scales + ridge) + square * 0.0, scaled)
        agreeing = if_less(zero, far, zero, agreeing)
    cdef vec share = magnitude(scaled) * (agreeing * unit)
    share = smaller(share, splat(1)) * (share * (0.5 / STEADY_COUNT))
    scale += share * (scale + ridge)
    scale = from_bits(as_bits(scale) & ~SCALE_NOTES | (count + is_young) & (SETTLED - 1))
    return Weighed(if_less(zero, agreeing, scale, old.scales), old.sums, scaled, share)


cdef inline void weigh_part(
    Model* model, Entries* entries, Part part, bint tallies, bint single
) noexcept nogil:
    """Add the part to the entries, and multiply it by the tail. The flags are constants."""
    cdef Counters counters = model.counters[0]  # no store can change a copy
    cdef Weighed own
    cdef vec zero = splat(0), values, x, weights
    cdef Py_ssize_t slot = entries.count, e = part.span.start, size = 2 if single else model.column_stride
    while e < part.span.stop:
        values = list_vector(entries.records + slot, part, e, size)
        store(entries.values + slot, values)
        gather_pairs(entries.records + slot, &own.scales, &own.sums)
        if tallies:
            x = if_less(own.scales, zero, zero, values)
            own = weigh_first_time(model, &counters, entries.records + slot, own, x, single)
            weights = thresholded(own.sums, counters.threshold)
            own.sums += weights * own.rebase
            store(entries.values + slot, values + values * own.rebase)
            entries.nonzeros = count_nonzero(entries.nonzeros, x)
        else:
            x = if_less(zero, own.scales, values, values * 0.0)
            own.scaled, own.rebase = x / (own.scales + counters.ridge), zero
            weights = thresholded(own.sums, counters.threshold)
        entries.products += own.scaled * weights
        entries.lengths += own.scaled * x
        store(entries.scales + slot, own.scales)
        if single:
            store(entries.sums + slot, own.sums)
        else:
            store(entries.scaled + slot, own.scaled)
            store(entries.rebase + slot, own.rebase)
        e, slot = e + LANES, slot + LANES
    entries.count = slot


cdef inline void place_entries(const Entries* entries, double* raw) noexcept nogil:
    """Add those of the head's columns to `raw`."""
    cdef Py_ssize_t e, first = 0
    cdef uint64_t in_head
    while first < entries.count:
        in_head, e = 0, min(first + 64, entries.count)
        while e > first:
            e -= LANES
            in_head = in_head << LANES | lanes_less(load(entries.scales + e), splat(0))
        while in_head:
            e, in_head = first + lowest_bit(in_head), in_head & (in_head - 1)
            raw[place_in_head(entries.scales + e)] += entries.values[e]
        first += 64


cdef inline void push_tail(const Entries* entries, vec push) noexcept nogil:
    """Write the records of a single output, with `push` times x added to the gradient sums.

    They go from the last to the first, so that a column's true entry overwrites its zeros.
    """
    cdef Py_ssize_t e = entries.count
    cdef vec sums
    while e:
        e -= LANES
        sums = load(entries.sums + e) + load(entries.values + e) * push
        store_pairs(entries.records + e, load(entries.scales + e), sums)


cdef inline vec tail_products(const Model* model, const Entries* entries, Py_ssize_t k) noexcept nogil:
    """The entries times the weights of a vector of outputs from k."""
    cdef vec own, sums = splat(0), limit = splat(model.counters.threshold)
    cdef Py_ssize_t e, left = min(model.n_outputs - k, <Py_ssize_t>LANES)
    for e in range(entries.count):
        own = vec_soft(load_first(entries.records[e] + 1 + k, left), limit)
        sums += own * entries.scaled[e]
    return sums


cdef void push_tail_classes(const Model* model, const Entries* entries, const double* pushes) noexcept nogil:
    """`push_tail` for several outputs."""
    cdef vec sums, threshold = splat(model.counters.threshold)
    cdef Py_ssize_t e, k, left
    cdef double* record
    for e in range(entries.count - 1, -1, -1):
        record, k = entries.records[e], 0
        record[0] = entries.scales[e]
        while k < model.n_outputs and entries.scaled[e]:
            left = min(model.n_outputs - k, <Py_ssize_t>LANES)
            sums = load_first(record + 1 + k, left)
            sums += load(pushes + k) * entries.values[e] + vec_soft(sums, threshold) * entries.rebase[e]
            store_first(record + 1 + k, sums, left)
            k += LANES
