# The records turned on their side, so that each field is contiguous, and the vector loops that read a block
# of dense rows against them.
#
# Needs matrix/storage, sgd/stage, sgd/state, sgd/steps, simd/vectors.

cdef enum:
    STEP_BLOCK = 4  # rows whose overlaps fit in registers
    N_OVERLAPS = STEP_BLOCK * (STEP_BLOCK + 1) // 2
    TALLIES = 3     # COUNT, SUM and SQUARES
    LONG_ROW = 2048  # columns, past which other rows would push the lines out of the cache


cdef struct Block:
    Py_ssize_t[STEP_BLOCK] rows
    double[STEP_BLOCK] masses  # what each unit of a row's pull adds to the lags
    double[16] overlaps        # of row r with row s <= r, at r (r + 1) / 2 + s; padded
    double nonzeros            # how many values are not zero, if the rows were tallied
    double* slab               # for each vector of columns, a vector of x - centre for each row
    double* pulls              # for each row, padded(n_outputs) products, which learning turns into pulls


cdef struct Lines:
    Py_ssize_t n_columns, width  # the second is padded
    double* fields               # a line of `width` numbers for each field of the records
    double* ease                 # 1 / (stiffness + ridge)
    double* tallies              # `fields`, or a stand-in that has only the lines of the tallies
    double* proposed             # the other of those two: the tallies if the next block is accepted
    Py_ssize_t* due              # room for a list of columns
    Stage* stage                 # NULL if rows are read in place
    Block* last                  # the latest to be accepted
    Block* next


cdef struct Tally:  # of the next block
    vec nonzeros
    vec excess  # how far the columns pass their limits


cdef inline Py_ssize_t lines_size(const Model* model) noexcept nogil:
    cdef Py_ssize_t n_lines = model.record_size + 2 + TALLIES + 2 * STEP_BLOCK
    return n_lines * padded(model.n_columns) + 2 * STEP_BLOCK * padded(model.n_outputs)


cdef void set_ease(const Lines* lines, double ridge) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < lines.width:
        store(lines.ease + j, reciprocal(load(lines.fields + STIFFNESS * lines.width + j) + ridge))
        j += LANES


cdef Lines open_lines(const Model* model, double* memory, Block* blocks, Stage* stage) noexcept nogil:
    cdef Py_ssize_t b, j, field, width = padded(model.n_columns)
    cdef double* ease = memory + model.record_size * width
    cdef Lines lines = Lines(
        model.n_columns, width, memory, ease, memory, ease + (2 - COUNT) * width, <Py_ssize_t*>(ease + width),
        stage, blocks, blocks + 1,
    )
    memset(blocks, 0, 2 * sizeof(Block))
    for b in range(2):
        blocks[b].slab = ease + (2 + TALLIES + b * STEP_BLOCK) * width
        blocks[b].pulls = memory + lines_size(model) - (b + 1) * STEP_BLOCK * padded(model.n_outputs)
    for j in range(model.n_columns):
        for field in range(model.record_size):
            memory[field * width + j] = model.records[j * model.record_size + field]
    set_ease(&lines, model.clock.now.ridge)
    return lines


cdef void close_lines(const Lines* lines, Model* model) noexcept nogil:
    cdef Py_ssize_t j, field, n_centred = 0, width = lines.width
    if lines.tallies != lines.fields:
        memcpy(lines.fields + COUNT * width, lines.tallies + COUNT * width, TALLIES * width * sizeof(double))
    for j in range(model.n_columns):
        for field in range(model.record_size):
            model.records[j * model.record_size + field] = lines.fields[field * width + j]
        model.centred[n_centred] = j
        n_centred += lines.fields[CENTRE * width + j] != 0
    model.clock.n_centred = n_centred


cdef inline void tally_vector(
    const Lines* lines, Py_ssize_t j, const vec* x, const vec* values, int n_rows, Tally* tally
) noexcept nogil:
    """A single row is added to the tallies. A block is only proposed."""
    cdef Py_ssize_t width = lines.width
    cdef double* after = (lines.tallies if n_rows == 1 else lines.proposed) + j
    cdef vec present = splat(0), shifted = load(lines.tallies + SUM * width + j)
    cdef vec squares = load(lines.tallies + SQUARES * width + j)
    cdef int r
    for r in range(n_rows):
        present = count_nonzero(present, x[r])
        shifted += values[r]
        squares += values[r] * values[r]
    store(after + COUNT * width, load(lines.tallies + COUNT * width + j) + present)
    store(after + SUM * width, shifted)
    store(after + SQUARES * width, squares)
    tally.nonzeros += present
    tally.excess = larger(tally.excess, squares - load(lines.fields + LIMIT * width + j))


cdef inline void read_vector(
    const Lines* lines, double* slab, Py_ssize_t j, const vec* x, int n_rows, vec* overlaps, Tally* tally
) noexcept nogil:
    cdef vec[STEP_BLOCK] values
    cdef vec scaled, centre = load(lines.fields + CENTRE * lines.width + j), ease = load(lines.ease + j)
    cdef int r, s
    for r in range(n_rows):
        values[r] = x[r] - centre
        scaled = values[r] * ease
        for s in range(r + 1):
            overlaps[r * (r + 1) // 2 + s] += scaled * values[s]
        store(slab + j * n_rows + r * LANES, values[r])
    if tally:
        tally_vector(lines, j, x, values, n_rows, tally)


cdef inline void read_columns(
    Lines lines, const char** rows, const char** later, bint narrow, int n_rows, Tally* tally
) noexcept nogil:
    """Read `rows`, and meanwhile ask for `later` ones."""
    cdef const char* row[STEP_BLOCK]
    cdef const char* ahead[STEP_BLOCK]
    cdef vec[STEP_BLOCK] x
    cdef vec[N_OVERLAPS] overlaps
    cdef double* slab = lines.next.slab
    cdef Py_ssize_t j = 0, size = 4 if narrow else 8
    cdef int r
    for r in range(n_rows):
        row[r], ahead[r] = rows[r], later[r]
        prefetch(ahead[r] + lines.n_columns * size - 1)
    for r in range(N_OVERLAPS):
        overlaps[r] = in_register(splat(0))
    while j + LANES <= lines.n_columns:
        for r in range(n_rows):
            prefetch(ahead[r] + j * size)
            x[r] = load(<const float*>row[r] + j) if narrow else load(<const double*>row[r] + j)
        read_vector(&lines, slab, j, x, n_rows, overlaps, tally)
        j += LANES
    if j < lines.n_columns:
        for r in range(n_rows):
            prefetch(ahead[r] + j * size)
            x[r] = load_numbers(row[r], narrow, j, lines.n_columns - j)
        read_vector(&lines, slab, j, x, n_rows, overlaps, tally)
    if n_rows > 1:  # a single row may yet revise the columns, so its length is left to `advance`
        write_totals(overlaps, N_OVERLAPS, lines.next.overlaps)


cdef inline void read_rows(
    const Lines* lines, const char** rows, const char** later, bint narrow, int n_rows, Tally* tally
) noexcept nogil:
    """A loop for each precision."""
    if narrow:
        read_columns(lines[0], rows, later, True, n_rows, tally)
    else:
        read_columns(lines[0], rows, later, False, n_rows, tally)


cdef inline bint read_next(const Run* run, const Lines* lines, Py_ssize_t i, int n_rows) noexcept nogil:
    """Read the rows from i into the next block. Say whether they keep every column within its limit.

    Here and above `n_rows` is a constant, 1 or STEP_BLOCK, so that the loops over rows unroll.
    """
    cdef const Storage* X = &run.X
    cdef const char* x[STEP_BLOCK]
    cdef const char* later[STEP_BLOCK]
    cdef Py_ssize_t row
    cdef Tally tally
    cdef int r
    for r in range(n_rows):
        row = stored_row(X, min(i + r + run.rows_ahead, X.n_rows - 1))
        fetch_target(run, row)
        lines.next.rows[r] = stored_row(X, i + r)
        x[r] = X.rows.data + lines.next.rows[r] * X.rows.stride
        later[r] = x[r] + 24 * CACHE_LINE if lines.width > LONG_ROW else X.rows.data + row * X.rows.stride
    for r in range(n_rows if lines.stage else 0):
        fetch_staged(run, lines.stage, i + r)
        x[r] = later[r] = <const char*>staged_row(lines.stage, X, i + r)
    cdef bint narrow = X.rows.narrow and not lines.stage
    if not run.model.tallies:
        read_rows(lines, x, later, narrow, n_rows, NULL)
        return True
    tally.nonzeros = tally.excess = splat(0)
    read_rows(lines, x, later, narrow, n_rows, &tally)
    lines.next.nonzeros = total(tally.nonzeros)
    return not any_less(splat(0), tally.excess)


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
    cdef vec pull, lag, values, length = splat(0), threshold = splat(model.clock.now.threshold)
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
            values = in_register(load(last + j * n_rows + r * LANES))
            pull += values * push[r]
            lag += values * lag_push[r]
        store(pulls + j, pull)
        store(lags + j, lag)
        pull = (vec_soft(pull, threshold) if n_rows == 1 else pull) * load(lines.ease + j)
        for r in range(n_rows):
            sums[r] += pull * load(rows + j * n_rows + r * LANES)
        if n_rows == 1:
            length += load(rows + j) * (load(rows + j) * load(lines.ease + j))
        j += LANES
    if n_rows == 1:  # not known until now, after any revisions
        lines.next.overlaps[0] = total(length)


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
