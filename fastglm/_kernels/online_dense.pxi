# The same steps as online_sparse.pxi, in vectors, for many dense rows. The records are turned on their
# side, so that each field is contiguous.
#
# Without L1 a product is linear in the pulls. So a block of rows is multiplied by the weights as they were
# before it, and each row's product is then corrected exactly, by its overlaps with the rows before it.

cdef enum:
    STEP_BLOCK = 4  # rows whose products and overlaps fit in registers


cdef struct Lines:
    Py_ssize_t width  # the columns, padded
    double* fields    # a line of `width` numbers for each field of the records
    double* ease      # 1 / (stiffness + ridge)
    double* tallies   # COUNT, SUM and SQUARES as they will be after the rows in hand
    double* values    # a line of x - centre for each row in hand
    double* staged    # a line for each row in hand that X does not store contiguously, and one of zeros


cdef inline Py_ssize_t lines_size(const Model* model) noexcept nogil:
    return (model.record_size + 5 + 2 * STEP_BLOCK) * padded(model.n_columns)


cdef void set_ease(Lines* lines, double ridge) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < lines.width:
        store(lines.ease + j, reciprocal(load(lines.fields + STIFFNESS * lines.width + j) + ridge))
        j += LANES


cdef Lines open_lines(const Model* model, double* memory) noexcept nogil:
    cdef Py_ssize_t j, field, width = padded(model.n_columns)
    cdef double* rest = memory + model.record_size * width
    cdef Lines lines = Lines(width, memory, rest, rest + width, rest + 4 * width, rest + (4 + STEP_BLOCK) * width)
    for j in range(model.n_columns):
        for field in range(model.record_size):
            memory[field * width + j] = model.records[j * model.record_size + field]
    set_ease(&lines, model.clock.now.ridge)
    return lines


cdef void close_lines(const Lines* lines, Model* model) noexcept nogil:
    cdef Py_ssize_t j, field, n_centred = 0
    for j in range(model.n_columns):
        for field in range(model.record_size):
            model.records[j * model.record_size + field] = lines.fields[field * lines.width + j]
        model.centred[n_centred] = j
        n_centred += lines.fields[CENTRE * lines.width + j] != 0
    model.clock.n_centred = n_centred


cdef enum:  # the sums over the columns that a block of rows needs
    OVERLAPS = 0  # of row r with row s <= r, at r (r + 1) / 2 + s
    PRODUCTS = STEP_BLOCK * (STEP_BLOCK + 1) // 2
    NONZEROS = PRODUCTS + STEP_BLOCK
    EXCESS  # positive if a column passes its limit
    N_SUMS


cdef struct Block:
    Py_ssize_t[STEP_BLOCK] rows
    const char* x[STEP_BLOCK]
    double[N_SUMS] sums


cdef inline void tally_vectors(Lines lines, Py_ssize_t j, const vec* x, int n_rows, vec* sums) noexcept nogil:
    cdef const double* field = lines.fields + j
    cdef vec[STEP_BLOCK] values
    cdef vec scaled, centre = load(field + CENTRE * lines.width), ease = load(lines.ease + j)
    cdef vec present = splat(0), shifted = load(field + SUM * lines.width)
    cdef vec squares = load(field + SQUARES * lines.width), pull = load(field + PULLS * lines.width)
    cdef int r, s
    for r in range(n_rows):
        values[r] = x[r] - centre
        present = if_less(splat(0), magnitude(x[r]), present + 1.0, present)
        shifted += values[r]
        squares += values[r] * values[r]
        scaled = values[r] * ease
        sums[PRODUCTS + r] += scaled * pull
        for s in range(r + 1):
            sums[r * (r + 1) // 2 + s] += scaled * values[s]
        store(lines.values + r * lines.width + j, values[r])
    store(lines.tallies + j, load(field + COUNT * lines.width) + present)
    store(lines.tallies + lines.width + j, shifted)
    store(lines.tallies + 2 * lines.width + j, squares)
    sums[NONZEROS] += present
    sums[EXCESS] = larger(sums[EXCESS], squares - load(field + LIMIT * lines.width))


cdef inline void tally_rows(
    Lines lines, const floating** rows, int n_rows, Py_ssize_t n_columns, double* out
) noexcept nogil:
    """Read a constant number of rows. The model does not change yet."""
    cdef vec[N_SUMS] sums
    cdef vec[STEP_BLOCK] x
    cdef Py_ssize_t j = 0
    cdef int r
    for r in range(N_SUMS):
        sums[r] = splat(0)
    while j + LANES <= n_columns:
        for r in range(n_rows):
            x[r] = load(rows[r] + j)
        tally_vectors(lines, j, x, n_rows, sums)
        j += LANES
    if j < n_columns:
        for r in range(n_rows):
            x[r] = load_first(rows[r] + j, n_columns - j)
        tally_vectors(lines, j, x, n_rows, sums)
    if n_rows == 1:
        out[OVERLAPS], out[NONZEROS], out[EXCESS] = total(sums[0]), total(sums[NONZEROS]), total(sums[EXCESS])
    else:
        for r in range(N_SUMS // LANES):
            store(out + r * LANES, totals(sums + r * LANES))


cdef inline void read_block(const Run* run, Lines lines, Py_ssize_t i, int n_rows, Block* block) noexcept nogil:
    cdef const Storage* X = &run.X
    cdef int r
    for r in range(n_rows):
        block.rows[r] = stored_row(X, i + r)
        if X.rows.data:
            block.x[r] = X.rows.data + block.rows[r] * X.rows.stride
        else:
            pack_row(X, i + r, lines.staged + STEP_BLOCK * lines.width, lines.staged + r * lines.width)
            block.x[r] = <const char*>(lines.staged + r * lines.width)
    if X.rows.narrow:
        tally_rows(lines, <const float**>block.x, n_rows, X.n_dense, block.sums)
    else:
        tally_rows(lines, <const double**>block.x, n_rows, X.n_dense, block.sums)


cdef inline void keep_tallies(Lines lines, Clock* clock, const Block* block) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < 3 * lines.width:
        store(lines.fields + COUNT * lines.width + j, load(lines.tallies + j))
        j += LANES
    clock.nonzeros += block.sums[NONZEROS]


cdef inline void apply_pulls(
    Lines lines, Py_ssize_t k, Py_ssize_t n_outputs, int n_rows, const double* pulls, const double* masses
) noexcept nogil:
    """Add the rows in hand to output k. Their pulls lie padded(n_outputs) apart."""
    cdef vec[STEP_BLOCK] push, lag_push
    cdef vec pull, lag, values
    cdef double* own = lines.fields + (PULLS + k) * lines.width
    cdef Py_ssize_t j = 0, lags = n_outputs * lines.width
    cdef int r
    for r in range(n_rows):
        push[r] = splat(pulls[r * padded(n_outputs) + k])
        lag_push[r] = push[r] * masses[r]
    while j < lines.width:
        pull, lag = load(own + j), load(own + lags + j)
        for r in range(n_rows):
            values = in_register(load(lines.values + r * lines.width + j))
            pull += values * push[r]
            lag += values * lag_push[r]
        store(own + j, pull)
        store(own + lags + j, lag)
        j += LANES


cdef inline void multiply_outputs(
    Lines lines, Py_ssize_t n_outputs, int n_rows, double threshold, double* out
) noexcept nogil:
    """The products of the rows in hand with each output's weights, padded(n_outputs) apart."""
    cdef vec[STEP_BLOCK * LANES] products
    cdef vec[STEP_BLOCK] sums
    cdef vec weights
    cdef const double* pulls = lines.fields + PULLS * lines.width
    cdef Py_ssize_t j, lane, k = 0
    cdef int r
    while k < n_outputs:
        for lane in range(LANES):
            j = 0
            for r in range(n_rows):
                sums[r] = splat(0)
            while j < lines.width and k + lane < n_outputs:
                weights = load(pulls + (k + lane) * lines.width + j)
                weights = (vec_soft(weights, splat(threshold)) if n_rows == 1 else weights) * load(lines.ease + j)
                for r in range(n_rows):
                    sums[r] += weights * load(lines.values + r * lines.width + j)
                j += LANES
            for r in range(n_rows):
                products[r * LANES + lane] = sums[r]
        for r in range(n_rows):
            store(out + r * padded(n_outputs) + k, totals(products + r * LANES))
        k += LANES


cdef inline void fetch_far_row(const Run* run, Py_ssize_t i) noexcept nogil:
    """Ask for a row some way past row i. The processor finds the rest of a long one by itself."""
    cdef const Storage* X = &run.X
    cdef Py_ssize_t line = 0, n_bytes = min(X.n_dense * (4 if X.rows.narrow else 8), 2048)
    if i + DIST < X.n_rows:
        i = stored_row(X, i + DIST)
        fetch_target(run, i)
        while X.rows.data and line < n_bytes:
            prefetch_far(X.rows.data + i * X.rows.stride + line)
            line += CACHE_LINE

import os
cdef int DIST = int(os.environ.get("DIST", 64))


cdef flat_void learn_block(Run* run, const Lines* lines, Py_ssize_t i, const Block* block) noexcept nogil:
    """Learn the rows that `block` has read, for one output."""
    cdef double[STEP_BLOCK * LANES] pulls
    cdef double[STEP_BLOCK] masses
    cdef double product
    cdef const double* overlaps = &block.sums[OVERLAPS]
    cdef int r, s
    for r in range(STEP_BLOCK):
        fetch_far_row(run, i + r)
        count_row(&run.model)
        product, masses[r] = block.sums[PRODUCTS + r], run.model.clock.mass
        for s in range(r):
            product += overlaps[s] * pulls[s * LANES]
        pulls[r * LANES] = learn_single(run, block.rows[r], product, overlaps[r])
        overlaps += r + 1
    apply_pulls(lines[0], 0, 1, STEP_BLOCK, pulls, masses)


cdef flat_void learn_block_classes(Run* run, const Lines* lines, Py_ssize_t i, const Block* block) noexcept nogil:
    cdef Py_ssize_t k, n_classes = run.model.n_outputs, spacing = padded(n_classes)
    cdef double[STEP_BLOCK] masses
    cdef const double* overlaps = &block.sums[OVERLAPS]
    cdef int r, s
    multiply_outputs(lines[0], n_classes, STEP_BLOCK, 0, run.z)
    for r in range(STEP_BLOCK):
        fetch_far_row(run, i + r)
        count_row(&run.model)
        masses[r] = run.model.clock.mass
        for s in range(r):
            add_scaled(run.z + r * spacing, overlaps[s], run.z + s * spacing, spacing)
        learn_classes(run, block.rows[r], run.z + r * spacing, overlaps[r])
        overlaps += r + 1
    for k in range(n_classes):
        apply_pulls(lines[0], k, n_classes, STEP_BLOCK, run.z, masses)


cdef flat_bint try_block(Run* run, const Lines* lines, Py_ssize_t i, Block* block) noexcept nogil:
    """Read a block from row i, and keep it unless it holds a row that must be learned alone."""
    cdef int r
    for r in range(STEP_BLOCK if run.weights else 0):
        if run.weights[stored_row(&run.X, i + r)] == 0:
            return False
    read_block(run, lines[0], i, STEP_BLOCK, block)
    if block.sums[EXCESS] > 0:
        return False
    keep_tallies(lines[0], run.model.clock, block)
    return True


cdef double revise_lines(const Lines* lines, Model* model) noexcept nogil:
    """Revise the columns that the row in hand has taken past their limits. Return its new length."""
    cdef Py_ssize_t j, width = lines.width
    cdef double* record
    cdef double length = 0
    for j in range(model.n_columns):
        record = lines.fields + j
        if record[SQUARES * width] > record[LIMIT * width]:
            lines.values[j] -= revise(model, record, width)
            lines.ease[j] = 1 / (record[STIFFNESS * width] + model.clock.now.ridge)
        length += lines.values[j] * (lines.values[j] * lines.ease[j])
    return length


cdef flat_void learn_alone(Run* run, const Lines* lines, Py_ssize_t i, Block* block) noexcept nogil:
    cdef Model* model = &run.model
    cdef Py_ssize_t k
    fetch_far_row(run, i)
    count_row(model)
    read_block(run, lines[0], i, 1, block)
    keep_tallies(lines[0], model.clock, block)
    cdef double mass = model.clock.mass
    cdef double length = revise_lines(lines, model) if block.sums[EXCESS] > 0 else block.sums[OVERLAPS]
    multiply_outputs(lines[0], model.n_outputs, 1, model.clock.now.threshold, run.z)
    if model.n_outputs == 1:
        run.z[0] = learn_single(run, block.rows[0], run.z[0], length)
    else:
        learn_classes(run, block.rows[0], run.z, length)
    for k in range(model.n_outputs):
        apply_pulls(lines[0], k, model.n_outputs, 1, run.z, &mass)


cdef void learn_dense(Run* run, Py_ssize_t start, Py_ssize_t stop, double* memory) noexcept nogil:
    cdef Model* model = &run.model
    cdef Lines lines = open_lines(model, memory)
    cdef Block block
    cdef Py_ssize_t i = start, next_try = start if model.rule.l1 == model.clock.now.threshold == 0 else stop
    while i < stop and isfinite(run.loss):
        if weight_at(run, stored_row(&run.X, i)) == 0:
            i += 1
            continue
        if model.clock.now.shrink < LEAST_SHRINK:
            absorb_shrink(model, lines.fields, 1, lines.width)
        if prepare_row(run, stored_row(&run.X, i)):
            set_ease(&lines, model.clock.now.ridge)
        if next_try <= i <= stop - STEP_BLOCK and not ticks_within(model, STEP_BLOCK):
            next_try = i + STEP_BLOCK
            if try_block(run, &lines, i, &block):
                if model.n_outputs == 1:
                    learn_block(run, &lines, i, &block)
                else:
                    learn_block_classes(run, &lines, i, &block)
                i += STEP_BLOCK
                continue
        learn_alone(run, &lines, i, &block)
        i += 1
    close_lines(&lines, model)
