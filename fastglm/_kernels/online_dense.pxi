# The same steps as online_sparse.pxi, in vectors, for many dense rows. The records are turned on their
# side, so that each field is contiguous.
#
# Without L1 a product is linear in the pulls. So a block of rows is multiplied by the weights as they were
# before it, and each row's product is then corrected exactly, by its overlaps with the rows before it.
# The weights are read and written once a block, and only a short chain leads from one slope to the next.

cdef enum:
    STEP_BLOCK = 4  # rows whose overlaps fit in registers
    N_OVERLAPS = STEP_BLOCK * (STEP_BLOCK + 1) // 2
    ROWS_AHEAD = 96  # between asking for a row and reading it

cdef enum:  # a block's slab has these vectors for each vector of columns: x - centre for each row, and then
    TALLIES = STEP_BLOCK  # COUNT, SUM and SQUARES as they are after those rows
    SLAB = TALLIES + 3


cdef struct Block:
    Py_ssize_t[STEP_BLOCK] rows
    double[STEP_BLOCK] masses  # what each unit of a row's pull adds to the lags
    double[16] overlaps        # of row r with row s <= r, at r (r + 1) / 2 + s; padded
    double nonzeros
    double* slab
    double* pulls              # for each row, padded(n_outputs) products, which learning turns into pulls


cdef struct Lines:
    Py_ssize_t n_columns, width  # the second is padded
    double* fields               # a line of `width` numbers for each field of the records
    double* ease                 # 1 / (stiffness + ridge)
    double* staged               # room for a block of rows that X stores by columns
    Block* last                  # the latest to be accepted, whose tallies are the true ones
    Block* next


cdef inline Py_ssize_t lines_size(const Model* model) noexcept nogil:
    cdef Py_ssize_t n_lines = model.record_size + 1 + STEP_BLOCK + 2 * SLAB
    return n_lines * padded(model.n_columns) + 2 * STEP_BLOCK * padded(model.n_outputs)


cdef inline double* in_slab(const Block* block, Py_ssize_t vector, Py_ssize_t j) noexcept nogil:
    return block.slab + (j // LANES * SLAB + vector) * LANES + j % LANES


cdef inline void move_tallies(const Lines* lines, const Block* block, Py_ssize_t j, bint home) noexcept nogil:
    """Copy column j's tallies from a block home to the fields, or the other way."""
    cdef Py_ssize_t t
    for t in range(3):
        if home:
            lines.fields[(COUNT + t) * lines.width + j] = in_slab(block, TALLIES + t, j)[0]
        else:
            in_slab(block, TALLIES + t, j)[0] = lines.fields[(COUNT + t) * lines.width + j]


cdef void set_ease(const Lines* lines, double ridge) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < lines.width:
        store(lines.ease + j, reciprocal(load(lines.fields + STIFFNESS * lines.width + j) + ridge))
        j += LANES


cdef Lines open_lines(const Model* model, double* memory, Block* blocks) noexcept nogil:
    cdef Py_ssize_t b, j, field, width = padded(model.n_columns)
    cdef double* ease = memory + model.record_size * width
    cdef Lines lines = Lines(model.n_columns, width, memory, ease, ease + width, blocks, blocks + 1)
    memset(blocks, 0, 2 * sizeof(Block))
    for b in range(2):
        blocks[b].slab = lines.staged + (STEP_BLOCK + b * SLAB) * width
        blocks[b].pulls = memory + lines_size(model) - (b + 1) * STEP_BLOCK * padded(model.n_outputs)
    for j in range(model.n_columns):
        for field in range(model.record_size):
            memory[field * width + j] = model.records[j * model.record_size + field]
        move_tallies(&lines, lines.last, j, False)
    set_ease(&lines, model.clock.now.ridge)
    return lines


cdef void close_lines(const Lines* lines, Model* model) noexcept nogil:
    cdef Py_ssize_t j, field, n_centred = 0
    for j in range(model.n_columns):
        if model.tallies:
            move_tallies(lines, lines.last, j, True)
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
        store(slab + j * SLAB + r * LANES, values[r])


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


cdef inline bint tally_next(Lines lines, int n_rows) noexcept nogil:
    """Work out the tallies after the next block. Say whether a column passes its limit."""
    cdef const double* before = lines.last.slab + TALLIES * LANES
    cdef double* slab = lines.next.slab
    cdef vec value, centre, present, shifted, squares, nonzeros = splat(0), excess = splat(0)
    cdef Py_ssize_t j = 0
    cdef int r
    while j < lines.width:
        centre, present = load(lines.fields + CENTRE * lines.width + j), splat(0)
        shifted, squares = load(before + LANES), load(before + 2 * LANES)
        for r in range(n_rows):
            value = in_register(load(slab + r * LANES))
            present = count_nonzero(present, value + centre)
            shifted += value
            squares += value * value
        store(slab + TALLIES * LANES, load(before) + present)
        store(slab + (TALLIES + 1) * LANES, shifted)
        store(slab + (TALLIES + 2) * LANES, squares)
        nonzeros += present
        excess = larger(excess, squares - load(lines.fields + LIMIT * lines.width + j))
        j, before, slab = j + LANES, before + SLAB * LANES, slab + SLAB * LANES
    lines.next.nonzeros = total(nonzeros)
    return total(excess) > 0


cdef own_void stage_row(const Storage* X, Py_ssize_t row, double* out) noexcept nogil:
    cdef const Strip* columns = X.columns
    cdef Py_ssize_t j
    for j in range(X.n_dense):
        out[j] = number_at(&columns[j], row)


cdef inline bint read_next(const Run* run, const Lines* lines, Py_ssize_t i, int n_rows) noexcept nogil:
    """Read the rows from i into the next block, with no change to the model. Say whether a revision is due.

    Here and below `n_rows` is a constant, 1 or STEP_BLOCK, so that the loops over rows unroll.
    """
    cdef const Storage* X = &run.X
    cdef const char* x[STEP_BLOCK]
    cdef int r
    for r in range(n_rows):
        lines.next.rows[r] = stored_row(X, i + r)
        if X.rows.data:
            x[r] = X.rows.data + lines.next.rows[r] * X.rows.stride
        else:
            stage_row(X, lines.next.rows[r], lines.staged + r * lines.width)
            x[r] = <const char*>(lines.staged + r * lines.width)
    if X.rows.narrow:
        read_columns(lines[0], <const float**>x, n_rows)
    else:
        read_columns(lines[0], <const double**>x, n_rows)
    return run.model.tallies and tally_next(lines[0], n_rows)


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
            values = in_register(load(last + j * SLAB + r * LANES))
            pull += values * push[r]
            lag += values * lag_push[r]
        store(pulls + j, pull)
        store(lags + j, lag)
        pull = (vec_soft(pull, threshold) if n_rows == 1 else pull) * load(lines.ease + j)
        for r in range(n_rows):
            sums[r] += pull * load(rows + j * SLAB + r * LANES)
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


cdef inline void fetch_far_row(const Run* run, Py_ssize_t i) noexcept nogil:
    """Ask for a row some way past row i. The processor finds the rest of a long one by itself."""
    cdef const Storage* X = &run.X
    cdef Py_ssize_t j, row
    if X.rows.data == NULL and X.picks and i + RUN * WINDOW < X.n_rows:
        row = X.picks[i + RUN * WINDOW]
        j = row % 8  # the eight rows that share a cache line also share the work
        while j < X.n_dense:
            prefetch_far(X.columns[j].data + row * X.columns[j].stride)
            j += 8
    if i + ROWS_AHEAD >= X.n_rows:
        return
    i = stored_row(X, i + ROWS_AHEAD)
    fetch_target(run, i)
    if X.rows.data:
        fetch_far(X.rows.data + i * X.rows.stride, min(X.n_dense * (4 if X.rows.narrow else 8), 2048))


cdef inline void learn_block(
    Run* run, Block* block, Py_ssize_t i, int n_rows, Py_ssize_t n_outputs
) noexcept nogil:
    """Turn the products of the rows from i into their pulls."""
    cdef Py_ssize_t spacing = padded(n_outputs)
    cdef const double* overlaps = block.overlaps
    cdef double[STEP_BLOCK] pulls
    cdef double product, intercept = run.model.intercepts[0]  # kept in a register
    cdef int r, s
    for r in range(n_rows):
        fetch_far_row(run, i + r)
        count_row(&run.model)
        block.masses[r] = run.model.clock.mass
        if n_outputs == 1:
            product = block.pulls[r * LANES]
            for s in range(r):
                product += overlaps[s] * pulls[s]
            pulls[r] = learn_single(run, block.rows[r], product, overlaps[r], &intercept)
            block.pulls[r * LANES] = pulls[r]
        else:
            for s in range(r):
                add_scaled(block.pulls + r * spacing, overlaps[s], block.pulls + s * spacing, spacing)
            learn_classes(run, block.rows[r], block.pulls + r * spacing, overlaps[r])
        overlaps += r + 1
    if n_outputs == 1:
        run.model.intercepts[0] = intercept


cdef inline bint block_fits(const Run* run, Py_ssize_t i, Py_ssize_t stop) noexcept nogil:
    """Whether nothing falls due in a block from row i."""
    cdef int r
    if i + STEP_BLOCK > stop or ticks_within(&run.model, STEP_BLOCK) or is_due(run, stored_row(&run.X, i)):
        return False
    for r in range(STEP_BLOCK if run.weights else 0):
        if run.weights[stored_row(&run.X, i + r)] == 0:
            return False
    return True


cdef inline void accept_next(Lines* lines, Clock* clock) noexcept nogil:
    clock.nonzeros += lines.next.nonzeros
    lines.last, lines.next = lines.next, lines.last


cdef inline void forget_pulls(const Lines* lines, const Model* model) noexcept nogil:
    """Mark the last block's pulls as applied."""
    memset(lines.last.pulls, 0, STEP_BLOCK * padded(model.n_outputs) * sizeof(double))


cdef flat_size learn_blocks(Run* run, Lines* lines, Py_ssize_t i, Py_ssize_t stop) noexcept nogil:
    """Learn whole blocks from row i for as long as they fit and revise no column. Return the next row."""
    cdef bint learning = False, reading = True
    while reading:
        if learning and run.model.n_outputs == 1:
            learn_block(run, lines.last, i - STEP_BLOCK, STEP_BLOCK, 1)
        elif learning:
            learn_block(run, lines.last, i - STEP_BLOCK, STEP_BLOCK, run.model.n_outputs)
        reading = block_fits(run, i, stop) and not read_next(run, lines, i, STEP_BLOCK)
        advance(lines[0], &run.model, STEP_BLOCK)
        if reading:
            accept_next(lines, run.model.clock)
            learning, i = True, i + STEP_BLOCK
    forget_pulls(lines, &run.model)
    return i


cdef apart_void revise_lines(const Lines* lines, Model* model) noexcept nogil:
    """Revise the columns that the next row takes past their limits, and work out its length again."""
    cdef Py_ssize_t j, width = lines.width
    cdef double* value
    cdef double length = 0
    for j in range(model.n_columns):
        value = in_slab(lines.next, 0, j)
        if value[(TALLIES + 2) * LANES] > lines.fields[LIMIT * width + j]:
            move_tallies(lines, lines.next, j, True)
            value[0] -= revise(model, lines.fields + j, width)
            move_tallies(lines, lines.next, j, False)
            lines.ease[j] = 1 / (lines.fields[STIFFNESS * width + j] + model.clock.now.ridge)
        length += value[0] * (value[0] * lines.ease[j])
    lines.next.overlaps[0] = length


cdef own_void advance_singly(const Lines* lines, const Model* model) noexcept nogil:
    advance(lines[0], model, 1)


cdef flat_size learn_singly(Run* run, Lines* lines, Py_ssize_t i, Py_ssize_t stop) noexcept nogil:
    """Learn rows one by one from row i, until something falls due. Return the next row."""
    cdef Model* model = &run.model
    cdef bint due
    while True:
        due = read_next(run, lines, i, 1)
        advance_singly(lines, model)
        if due:
            forget_pulls(lines, model)
            model.clock.tallied += 1  # the statistics hold this row, though it is counted later
            revise_lines(lines, model)
            model.clock.tallied -= 1
            advance_singly(lines, model)
        accept_next(lines, model.clock)
        learn_block(run, lines.last, i, 1, model.n_outputs)
        i += 1
        if i >= stop or is_due(run, stored_row(&run.X, i)):
            advance_singly(lines, model)
            forget_pulls(lines, model)
            return i


cdef inline bint is_due(const Run* run, Py_ssize_t row) noexcept nogil:
    """Whether learn_dense has something to do before this row."""
    if weight_at(run, row) == 0 or run.model.clock.now.shrink < LEAST_SHRINK or not run.model.clock.has_level:
        return True
    return ticks_within(&run.model, 1) or run.ledger.count >= TICK


cdef void learn_dense(Run* run, Py_ssize_t start, Py_ssize_t stop, double* memory) noexcept nogil:
    cdef Model* model = &run.model
    cdef Block[2] blocks
    cdef Lines lines = open_lines(model, memory, blocks)
    cdef Py_ssize_t i = start
    cdef bint linear = model.rule.l1 == 0 and model.clock.now.threshold == 0
    while i < stop and isfinite(run.loss):
        if weight_at(run, stored_row(&run.X, i)) == 0:
            i += 1
            continue
        if model.clock.now.shrink < LEAST_SHRINK:
            absorb_shrink(model, lines.fields, 1, lines.width)
        if prepare_row(run, stored_row(&run.X, i)):
            set_ease(&lines, model.clock.now.ridge)
        if linear and block_fits(run, i, stop):
            i = learn_blocks(run, &lines, i, stop)
            if i == stop or is_due(run, stored_row(&run.X, i)):
                continue
        i = learn_singly(run, &lines, i, min(i + STEP_BLOCK, stop) if linear else stop)
    close_lines(&lines, model)
