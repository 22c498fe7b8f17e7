# The default rule for a single output, with one sweep over the head for each row.
#
# A processor can keep few operations waiting. So the loop over rows does only what the next row needs, and
# the losses and curvatures follow in vectors. With neither L1 nor a tail, the loop also `lags`: a row's slope
# is worked out in the middle of the next row's sweep. That sweep lacks the row's step, and the overlap of the
# two rows makes up for it exactly.
#
# Needs matrix/storage, sgd/head, sgd/losses, sgd/rows, sgd/state, sgd/tail, sgd/work, simd/vectors.

cdef enum:  # the sums of a sweep: the row, with a one for the intercept, times
    LAST     # the last iterate
    SERVED   # the mean, or under L1 the model
    OVERLAP  # the row before, over the scales
    LENGTH   # itself, over the scales
    N_SUMS

cdef enum:
    LINE = 8  # doubles in a cache line


cdef struct RowBatch:  # the rows that count, among some. Their y and weights are in `run.losses`
    Py_ssize_t[LOSS_BATCH] rows
    double[LOSS_BATCH] offsets, z, slopes, curvatures
    double[LOSS_BATCH] mixing  # the share of z in the model's predictor
    double[N_SUMS * LOSS_BATCH + LANES] sums


cdef struct Pending:  # a step that the head has yet to take
    vec push        # for each unit of the direction, in every lane
    double* scaled  # the direction: a centred row over (scale + ridge)


cdef struct Sweep:
    Model model           # a copy, which no store can change
    Strip values          # the row's, in the head
    Py_ssize_t size       # their count
    Py_ssize_t ahead      # the bytes from them to those of a later row, to ask for
    Pending older, newer  # the sweep takes the first; there is a second if it lags
    bint lags, has_l1
    double mixing, threshold
    vec[N_SUMS] sums
    vec excess  # positive in some lane if the row has outliers


cdef inline void sweep_vector(Sweep* sweep, Py_ssize_t h, vec x, bint tallies) noexcept nogil:
    """Take the older step, multiply by the row, and put its direction in that step's place."""
    cdef const Model* model = &sweep.model
    cdef vec rate = load(line(model, RATE) + h), mean = load(line(model, WEIGHTS + 1) + h)
    cdef vec last = load(line(model, WEIGHTS) + h) + load(sweep.older.scaled + h) * sweep.older.push
    x -= load(line(model, CENTRE) + h)
    store(line(model, WEIGHTS) + h, last)
    store(sweep.older.scaled + h, x * rate)
    if sweep.lags:
        sweep.sums[<int>OVERLAP] += x * load(sweep.newer.scaled + h)
    elif sweep.has_l1:
        last = vec_soft(last, rate * sweep.threshold)
        mean = served_in_head(model, 0, h, sweep.mixing, sweep.threshold)
    sweep.sums[<int>LAST] += x * last
    sweep.sums[<int>SERVED] += x * mean
    sweep.sums[<int>LENGTH] += x * (x * rate)
    if tallies:
        sweep.excess = larger(sweep.excess, tally(model, h, &x, 1))


cdef inline void sweep_numbers(
    Sweep* sweep, const floating* x, Py_ssize_t h, Py_ssize_t stop, bint tallies
) noexcept nogil:
    cdef const floating* ahead = <const floating*>(<const char*>x + sweep.ahead)
    cdef int k
    while sweep.lags and h + LINE <= stop:
        prefetch(ahead + h)
        for k in range(LINE // LANES):
            sweep_vector(sweep, h + k * LANES, load(x + h + k * LANES), tallies)
        h += LINE
    while h < stop:
        prefetch(ahead + h)
        prefetch(<const char*>(ahead + h) + CACHE_LINE - 1)  # a load waits for the lanes that it skips too
        sweep_vector(sweep, h, load_first(x + h, min(stop - h, <Py_ssize_t>LANES)), tallies)
        h += LANES


cdef inline void sweep_part(Sweep* sweep, Py_ssize_t start, Py_ssize_t stop, bint tallies) noexcept nogil:
    """Each call here becomes a loop of its own, with no test in it."""
    if sweep.values.narrow and tallies:
        sweep_numbers(sweep, <const float*>sweep.values.data, start, stop, True)
    elif sweep.values.narrow:
        sweep_numbers(sweep, <const float*>sweep.values.data, start, stop, False)
    elif tallies:
        sweep_numbers(sweep, <const double*>sweep.values.data, start, stop, True)
    else:
        sweep_numbers(sweep, <const double*>sweep.values.data, start, stop, False)


cdef inline void start_sweep(Sweep* sweep, double offset) noexcept nogil:
    """With the intercept."""
    cdef const Model* model = &sweep.model
    cdef double rate = model.counters.intercept_rate
    model.intercepts[0] += first_lane(sweep.older.push) * rate
    cdef double served = served_intercept(model, 0) if sweep.has_l1 else model.intercepts[1]
    sweep.mixing, sweep.threshold, sweep.excess = model.counters.mixing, model.counters.threshold, splat(0)
    sweep.sums[<int>LAST] = splat(model.intercepts[0] + offset) * (1.0 / LANES)
    sweep.sums[<int>SERVED] = splat(served) * (1.0 / LANES)
    sweep.sums[<int>OVERLAP] = sweep.sums[<int>LENGTH] = splat(rate) * (1.0 / LANES)


cdef inline void take_step(const Model* model, Pending step) noexcept nogil:
    add_scaled(line(model, WEIGHTS), first_lane(step.push), step.scaled, padded(head_size(model)))
    model.intercepts[0] += first_lane(step.push) * model.counters.intercept_rate


cdef inline vec find_push(
    Pass* run, const Sweep* sweep, RowBatch* batch, Py_ssize_t r, double tail_length
) noexcept nogil:
    """The step of row r, from its sums. In an epoch, its slope is that half-way along the tail's part."""
    cdef const Loss* loss = &run.model.rule.loss
    cdef const double* sums = &batch.sums[N_SUMS * r]
    cdef double step = sweep.model.counters.step * run.losses.weight[r]
    cdef vec z = splat(sums[<int>LAST]), usual = splat(sweep.model.intercepts[0] + batch.offsets[r])
    if sweep.lags:
        z += sweep.older.push * sums[<int>OVERLAP]
    cdef LossTerms terms = step_terms(loss, splat(run.losses.y[r]), z, usual)
    batch.z[r], batch.slopes[r] = first_lane(z), first_lane(terms.slope)
    batch.curvatures[r] = first_lane(terms.curvature)
    if tail_length:  # that slope is unbiased
        terms.slope *= terms.room / (terms.room + 1e-300 + magnitude(terms.slope) * (step * tail_length / 2))
    if step * sums[<int>LENGTH] > free_reach(loss):
        terms.slope = held_slope(&terms, step * sums[<int>LENGTH])
    return terms.slope * -step


cdef inline void sweep_row(
    Pass* run, Sweep* sweep, RowBatch* batch, Py_ssize_t r, bint tallies
) noexcept nogil:
    """Tally row r and multiply it by the head, under the scales that it leads to."""
    cdef Py_ssize_t middle = sweep.size // (2 * LINE) * LINE if sweep.lags else 0
    cdef Counters* counters = sweep.model.counters
    start_sweep(sweep, batch.offsets[r])
    if tallies:
        counters.tallied += 1
    if sweep.lags:
        sweep_part(sweep, 0, middle, tallies)
        if r:
            sweep.newer.push = find_push(run, sweep, batch, r - 1, 0)
    sweep_part(sweep, middle, sweep.size, tallies)
    if tallies and any_less(splat(0), sweep.excess):
        take_step(&run.model, sweep.newer)
        sweep.older.push = sweep.newer.push = splat(0)
        centre_head(&run.model, sweep.values, sweep.older.scaled)
        meet_outliers(&run.model, sweep.older.scaled)
        start_sweep(sweep, batch.offsets[r])
        sweep_part(sweep, 0, sweep.size, False)
    batch.mixing[r] = 0 if sweep.has_l1 else counters.mixing
    counters.mixing += counters.mixing_step


cdef inline Py_ssize_t learn_batch(Pass* run, Work* work, RowBatch* batch, bint lags) noexcept nogil:
    """Return how many of its rows had room. `lags` is a constant."""
    cdef Counters* counters = run.model.counters
    cdef Entries* entries = &work.entries
    cdef Storage X = run.X
    cdef bint is_split = work.n_aligned < run.model.n_columns, tallies = work.tallies
    cdef bint recurs = run.visit != ONLY_VISIT
    cdef Py_ssize_t i, r = 0, count = run.losses.count, lead = run.lead * (X.n_dense <= LONG_ROW)
    cdef Sweep sweep
    sweep.model, sweep.values, sweep.size, sweep.ahead = run.model, X.rows, head_size(&run.model), 0
    sweep.older, sweep.newer = Pending(splat(0), work.rows), Pending(splat(0), work.last_rows)
    sweep.lags, sweep.has_l1 = lags, not lags and has_l1(&run.model)
    entries.count, entries.products, entries.lengths = 0, splat(0), splat(0)
    while r < count and (not is_split or has_room(run, work, batch.rows[r], 1)):
        i = batch.rows[r]
        if is_split:
            sweep.values = place_row(run, work, i) if lags else split_row(run, work, i, True)
            sweep.size = head_size(&run.model)
        elif X.rows.data:
            sweep.values.data = X.rows.data + stored_row(&X, i) * X.rows.stride
            sweep.ahead = (stored_row(&X, min(i + lead, X.n_rows - 1)) - stored_row(&X, i)) * X.rows.stride
            fetch_group(run, i)
        else:
            sweep.values = dense_row(run, i)
        sweep_row(run, &sweep, batch, r, tallies)
        if not lags:
            sweep.sums[<int>LAST] += entries.products
            sweep.sums[<int>SERVED] += entries.products
            sweep.sums[<int>LENGTH] += entries.lengths
        write_totals(sweep.sums, N_SUMS, &batch.sums[N_SUMS * r])
        if lags:
            sweep.older, sweep.newer = sweep.newer, Pending(splat(0), sweep.older.scaled)
        else:
            sweep.older.push = find_push(run, &sweep, batch, r, total(entries.lengths) if recurs else 0)
        if is_split:  # from here to the tail's step, nothing waits for the slope
            fetch_ahead(run, i)
            clear_raw(work.raw, sweep.size)
        if not lags:
            if tallies or run.model.rule.loss.family == BINOMIAL or first_lane(sweep.older.push):
                push_tail(entries, sweep.older.push, sweep.threshold, tallies)
            counters.threshold += counters.step * run.model.rule.l1
        r += 1
    take_step(&run.model, sweep.older)
    if lags and r:
        take_step(&run.model, Pending(find_push(run, &sweep, batch, r - 1, 0), sweep.newer.scaled))
    return r


cdef inline void open_batch(Pass* run, RowBatch* batch, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t i, row, count = 0
    cdef double others = target_of(&run.model.rule, 0)
    for i in range(start, stop):
        row = stored_row(&run.X, i)
        batch.rows[count], batch.offsets[count] = i, offset_at(run, row, 0)
        run.losses.y[count], run.losses.weight[count] = run.y[row], weight_at(run, row)
        count += weight_at(run, row) != 0
    for i in range(count if others else 0):
        run.losses.y[i] = target_of(&run.model.rule, run.losses.y[i])
    run.losses.count = count


cdef inline void close_batch(Pass* run, RowBatch* batch, Py_ssize_t count) noexcept nogil:
    """Count the rows that were learned, with their losses and their curvatures."""
    cdef Counters* counters = run.model.counters
    cdef LossBuffer* losses = &run.losses
    cdef bint is_geometric = is_robust(&run.model.rule.loss) and not run.model.rule.has_classes
    cdef double served
    cdef vec curvature, weight
    cdef Py_ssize_t r
    for r in range(count):
        served = batch.sums[N_SUMS * r + SERVED] + batch.offsets[r] + batch.sums[N_SUMS * r + LENGTH] * 0
        losses.z[r] = served + batch.mixing[r] * (batch.z[r] - served)
    r = -LANES
    while (r := r + LANES) < count:
        curvature = first_lanes(load(&batch.curvatures[r]), count - r)
        weight = first_lanes(load(&losses.weight[r]), count - r)
        if is_geometric:  # outliers hardly move that mean
            weight = first_lanes(count_nonzero(splat(0), load(&batch.slopes[r])), count - r)
            counters.curvature_sum += total(if_less(splat(0), weight, vec_log(curvature), weight))
            counters.curvature_count += total(weight)
        else:
            curvature *= weight
            note_curvatures(counters, curvature * curvature, min(count - r, <Py_ssize_t>LANES))
    counters.rows += count
    counters.weight += sum_of(losses.weight, count)
    losses.count = count
    add_losses(run)


cdef own_void learn_single(Pass* run, Work* work, Py_ssize_t* next_row, Py_ssize_t stop) noexcept nogil:
    """Learn rows up to `stop`, or to one that needs more room."""
    cdef Counters* counters = run.model.counters
    cdef Py_ssize_t count, end
    cdef RowBatch batch
    cdef bint is_alone
    while next_row[0] < stop:
        is_alone = counters.step == 0 or counters.rows == counters.probe
        end = min(stop, next_row[0] + (1 if is_alone else LOSS_BATCH))
        open_batch(run, &batch, next_row[0], end)
        if counters.step == 0 and run.losses.count:
            start_steps(run, stored_row(&run.X, next_row[0]))
        if has_l1(&run.model) or has_tail(run, work):
            count = learn_batch(run, work, &batch, False)
        else:
            count = learn_batch(run, work, &batch, True)
        if count < run.losses.count:
            end = stop = batch.rows[count]
        next_row[0] = end
        close_batch(run, &batch, count)
