# The records turned on their side, so that each field is contiguous, and the vector loops that read a block
# of dense rows against them.

cdef enum:
    STEP_BLOCK = 4  # rows whose overlaps fit in registers
    N_OVERLAPS = STEP_BLOCK * (STEP_BLOCK + 1) // 2
    TALLIES = 3     # COUNT, SUM and SQUARES


cdef struct Block:
    Py_ssize_t[STEP_BLOCK] rows
    double[STEP_BLOCK] masses  # what each unit of a row's pull adds to the lags
    double[16] overlaps        # of row r with row s <= r, at r (r + 1) / 2 + s; padded
    double* slab               # for each vector of columns, a vector of x - centre for each row
    double* pulls              # for each row, padded(n_outputs) products, which learning turns into pulls


cdef struct Lines:
    Py_ssize_t n_columns, width  # the second is padded
    double* fields               # a line of `width` numbers for each field of the records
    double* ease                 # 1 / (stiffness + ridge)
    double* tallies              # for each vector of columns, a vector of each; those in `fields` are stale
    double* proposed             # the tallies after the next block, should it be accepted
    Stage* stage                 # NULL if rows are read in place
    Block* last                  # the latest to be accepted
    Block* next


cdef inline Py_ssize_t lines_size(const Model* model) noexcept nogil:
    cdef Py_ssize_t n_lines = model.record_size + 1 + 2 * (TALLIES + STEP_BLOCK)
    return n_lines * padded(model.n_columns) + 2 * STEP_BLOCK * padded(model.n_outputs)


cdef inline void move_tallies(const Lines* lines, Py_ssize_t j, bint home) noexcept nogil:
    """Copy column j's tallies home to the fields, or the other way."""
    cdef double* tallies = lines.tallies + j // LANES * TALLIES * LANES + j % LANES
    cdef Py_ssize_t t
    for t in range(TALLIES):
        if home:
            lines.fields[(COUNT + t) * lines.width + j] = tallies[t * LANES]
        else:
            tallies[t * LANES] = lines.fields[(COUNT + t) * lines.width + j]


cdef void set_ease(const Lines* lines, double ridge) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < lines.width:
        store(lines.ease + j, reciprocal(load(lines.fields + STIFFNESS * lines.width + j) + ridge))
        j += LANES


cdef Lines open_lines(const Model* model, double* memory, Block* blocks, Stage* stage) noexcept nogil:
    cdef Py_ssize_t b, j, field, width = padded(model.n_columns)
    cdef double* ease = memory + model.record_size * width
    cdef double* proposed = ease + (1 + TALLIES) * width
    cdef Lines lines = Lines(
        model.n_columns, width, memory, ease, ease + width, proposed, stage, blocks, blocks + 1
    )
    memset(blocks, 0, 2 * sizeof(Block))
    for b in range(2):
        blocks[b].slab = proposed + (TALLIES + b * STEP_BLOCK) * width
        blocks[b].pulls = memory + lines_size(model) - (b + 1) * STEP_BLOCK * padded(model.n_outputs)
    for j in range(model.n_columns):
        for field in range(model.record_size):
            memory[field * width + j] = model.records[j * model.record_size + field]
        move_tallies(&lines, j, False)
    set_ease(&lines, model.clock.now.ridge)
    return lines


cdef void close_lines(const Lines* lines, Model* model) noexcept nogil:
    cdef Py_ssize_t j, field, n_centred = 0
    for j in range(model.n_columns):
        if model.tallies:
            move_tallies(lines, j, True)
        for field in range(model.record_size):
            model.records[j * model.record_size + field] = lines.fields[field * lines.width + j]
        model.centred[n_centred] = j
        n_centred += lines.fields[CENTRE * lines.width + j] != 0
    model.clock.n_centred = n_centred


cdef inline void read_vector(
    const Lines* lines, double* slab, Py_ssize_t j, const vec* x, int n_rows, vec* sums
) noexcept nogil:
    cdef vec[STEP_BLOCK] values
    cdef vec scaled, centre = load(lines.fields + CENTRE * lines.width + j), ease = load(lines.ease + j)
    cdef int r, s
    for r in range(n_rows):
        values[r] = x[r] - centre
        scaled = values[r] * ease
        for s in range(r + 1):
            sums[r * (r + 1) // 2 + s] += scaled * values[s]
        store(slab + j * STEP_BLOCK + r * LANES, values[r])


cdef inline void read_columns(Lines lines, const floating** rows, int n_rows) noexcept nogil:
    cdef const floating* row[STEP_BLOCK]
    cdef vec[STEP_BLOCK] x
    cdef vec[N_OVERLAPS] sums
    cdef double* slab = lines.next.slab
    cdef Py_ssize_t j = 0
    cdef int r
    for r in range(n_rows):
        row[r] = rows[r]
    for r in range(N_OVERLAPS):
        sums[r] = in_register(splat(0))
    while j + LANES <= lines.n_columns:
        for r in range(n_rows):
            x[r] = load(row[r] + j)
        read_vector(&lines, slab, j, x, n_rows, sums)
        j += LANES
    if j < lines.n_columns:
        for r in range(n_rows):
            x[r] = load_first(row[r] + j, lines.n_columns - j)
        read_vector(&lines, slab, j, x, n_rows, sums)
    if n_rows == 1:
        lines.next.overlaps[0] = total(sums[0])
    else:
        write_totals(sums, N_OVERLAPS, lines.next.overlaps)


cdef inline vec tally_vector(
    const Lines* lines, Py_ssize_t j, int n_rows, double* after, vec* nonzeros
) noexcept nogil:
    """Write the tallies of the columns from j after the next block. Return how far they pass their limits."""
    cdef const double* before = lines.tallies + j * TALLIES
    cdef vec value, centre = load(lines.fields + CENTRE * lines.width + j), present = splat(0)
    cdef vec shifted = load(before + LANES), squares = load(before + 2 * LANES)
    cdef int r
    for r in range(n_rows):
        value = in_register(load(lines.next.slab + j * STEP_BLOCK + r * LANES))
        present = count_nonzero(present, value + centre)
        shifted += value
        squares += value * value
    store(after + j * TALLIES, load(before) + present)
    store(after + j * TALLIES + LANES, shifted)
    store(after + j * TALLIES + 2 * LANES, squares)
    nonzeros[0] += present
    return squares - load(lines.fields + LIMIT * lines.width + j)


cdef inline bint tally_block(Lines* lines, Clock* clock) noexcept nogil:
    """Add the next block to the statistics, unless that takes a column past its limit. Say which."""
    cdef Lines own = lines[0]
    cdef vec nonzeros = splat(0), excess = splat(0)
    cdef Py_ssize_t j = 0
    while j < own.width:
        excess = larger(excess, tally_vector(&own, j, STEP_BLOCK, own.proposed, &nonzeros))
        j += LANES
    if total(excess) > 0:
        return False
    lines.tallies, lines.proposed = own.proposed, own.tallies
    clock.nonzeros += total(nonzeros)
    return True


cdef inline void read_next(const Run* run, const Lines* lines, Py_ssize_t i, int n_rows) noexcept nogil:
    """Read the rows from i into the next block, with no change to the model.

    Here and below `n_rows` is a constant, 1 or STEP_BLOCK, so that the loops over rows unroll.
    """
    cdef const Storage* X = &run.X
    cdef const char* x[STEP_BLOCK]
    cdef int r
    for r in range(n_rows):
        lines.next.rows[r] = stored_row(X, i + r)
        if lines.stage:
            x[r] = <const char*>staged_row(lines.stage, X, i + r)
        else:
            x[r] = X.rows.data + lines.next.rows[r] * X.rows.stride
    if X.rows.narrow and not lines.stage:
        read_columns(lines[0], <const float**>x, n_rows)
    else:
        read_columns(lines[0], <const double**>x, n_rows)


cdef inline void write_totals(const vec* sums, int count, double* out) noexcept nogil:
    """The total of each of a constant count of vectors."""
    cdef vec[LANES] group
    cdef int g, lane
    for g in range((count + LANES - 1) // LANES):
        for lane in range(LANES):
            group[lane] = sums[g * LANES + lane] if g * LANES + lane < count else splat(0)
        store(out + g * LANES, totals(group))


cdef inline void advance_output(
    Lines lines, const Model* model, Py_ssize_t k, int n_rows, vec* sums
) noexcept nogil:
    """Apply the pulls of the last block to output k, and multiply its new weights by the next block."""
    cdef vec[STEP_BLOCK] push, lag_push
    cdef vec pull, lag, values, threshold = splat(model.clock.now.threshold)
    cdef double* pulls = lines.fields + (PULLS + k) * lines.width
    cdef double* lags = pulls + model.n_outputs * lines.width
    cdef const double* last = lines.last.slab
    cdef const double* rows = lines.next.slab
    cdef Py_ssize_t j = 0
    cdef int r
    for r in range(n_rows):
        push[r] = splat(lines.last.pulls[r * padded(model.n_outputs) + k])
        lag_push[r], sums[r] = push[r] * lines.last.masses[r], splat(0)
    while j < lines.width:
        pull, lag = load(pulls + j), load(lags + j)
        for r in range(n_rows):
            values = in_register(load(last + j * STEP_BLOCK + r * LANES))
            pull += values * push[r]
            lag += values * lag_push[r]
        store(pulls + j, pull)
        store(lags + j, lag)
        pull = (vec_soft(pull, threshold) if n_rows == 1 else pull) * load(lines.ease + j)
        for r in range(n_rows):
            sums[r] += pull * load(rows + j * STEP_BLOCK + r * LANES)
        j += LANES


cdef inline void advance(Lines lines, const Model* model, int n_rows) noexcept nogil:
    """advance_output for each output. The products go to the next block."""
    cdef vec[STEP_BLOCK] sums
    cdef vec[STEP_BLOCK * LANES] group
    cdef Py_ssize_t lane, k = 0
    cdef int r
    if model.n_outputs == 1:
        advance_output(lines, model, 0, n_rows, sums)
        for r in range(n_rows):
            lines.next.pulls[r * LANES] = total(sums[r])
        return
    while k < model.n_outputs:
        for lane in range(LANES):
            if k + lane < model.n_outputs:
                advance_output(lines, model, k + lane, n_rows, sums)
            for r in range(n_rows):
                group[r * LANES + lane] = sums[r] if k + lane < model.n_outputs else splat(0)
        for r in range(n_rows):
            store(lines.next.pulls + r * padded(model.n_outputs) + k, totals(group + r * LANES))
        k += LANES
