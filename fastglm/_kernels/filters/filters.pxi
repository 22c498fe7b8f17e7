# Adaptive filters. `samples` holds either rows of regressors end to end, or a signal that follows the
# n_taps - 1 samples before it. Weights come and go newest sample first.
#
# Needs simd/arithmetic, simd/vectors.

from libc.math cimport fabs, isfinite, sqrt

cdef enum:
    LMS_BLOCK = 2 * LANES  # samples of a signal that share one pass over the weights
    LMS_BLOWN_UP = 100  # times the largest target
    LMS_MOST_TURNOVER = 8192  # keeps the sliding sums good to twelve digits
    LMS_LOUD_ERROR = 2  # times the largest target
    LMS_ONSET = 4, LMS_EARLY_ONSET = 1000  # times the mean energy; and that over the samples so far


cdef struct Windows:  # input vector t is the n_taps numbers from x + t * stride
    const double* x
    Py_ssize_t n_taps, stride, count
    Py_ssize_t n_blocked  # how many can go in blocks, which read some way past their last window
    bint newest_last


cdef Windows windows_of(const double[::1] samples, bint signal, Py_ssize_t n_taps, Py_ssize_t count) except *:
    cdef Py_ssize_t stride = 1 if signal else n_taps
    if n_taps < 1 or count < 1 or samples.shape[0] != (count - 1) * stride + n_taps:
        raise ValueError("The filter's state does not match its number of taps.")
    cdef Py_ssize_t n_blocked = max(count - LMS_BLOCK - 1, 0) // LMS_BLOCK * LMS_BLOCK if signal else 0
    return Windows(&samples[0], n_taps, stride, count, n_blocked, signal)


cdef inline void copy_taps(const Windows* X, double* out, const double* taps) noexcept nogil:
    """Copy between the order of the windows and newest first."""
    cdef Py_ssize_t k
    if X.newest_last:
        for k in range(X.n_taps):
            out[k] = taps[X.n_taps - 1 - k]
    else:
        memcpy(out, taps, X.n_taps * sizeof(double))


cdef inline void block_outputs(double* y, const double* w, const double* x, Py_ssize_t n) noexcept nogil:
    """y[i] = w . x[i : i + n] for a block; w is padded with zeros. Each load of x serves two outputs."""
    cdef vec[LMS_BLOCK] sums
    cdef vec taps = load(w), earlier, window
    cdef Py_ssize_t i, k = LANES
    for i in range(LANES):
        sums[i], sums[i + LANES] = taps * load(x + i), splat(0)
    while k < n:
        earlier, taps = taps, load(w + k)
        for i in range(LANES):
            window = in_register(load(x + k + i))
            sums[i] += taps * window
            sums[i + LANES] += earlier * window
        k += LANES
    for i in range(LANES):
        sums[i + LANES] += taps * load(x + k + i)
    store(y, totals(&sums[0]))
    store(y + LANES, totals(&sums[LANES]))


cdef inline void block_update(
    double* w, double kept, const double* gains, const double* x, Py_ssize_t n
) noexcept nogil:
    """w = kept * w + the sum over a block of gains[i] * x[i : i + n]. The padding of w stays zero."""
    cdef vec[LMS_BLOCK] gain
    cdef vec taps = load(w) * kept, later, window
    cdef Py_ssize_t i, k = 0
    for i in range(LMS_BLOCK):
        gain[i] = splat(gains[i])
    for i in range(LANES):
        taps += gain[i] * load(x + i)
    while k < n:
        later = load(w + k + LANES) * kept
        for i in range(LANES):
            window = in_register(load(x + k + LANES + i))
            taps += gain[i + LANES] * window
            later += gain[i] * window
        store(w + k, taps)
        taps = later
        k += LANES
    if k > n:
        store(w + k - LANES, load_below(w + k - LANES, n - k + LANES))


def apply_filter(const double[::1] samples, bint signal, const double[::1] weights, double[::1] output):
    """Fill `output` with what fixed weights give. False if some of it is not finite."""
    cdef Windows X = windows_of(samples, signal, weights.shape[0], output.shape[0])
    cdef Scratch w = Scratch(padded(X.n_taps))
    cdef Py_ssize_t t
    with nogil:
        copy_taps(&X, w.data, &weights[0])
        for t in range(X.n_blocked // LMS_BLOCK):
            block_outputs(&output[t * LMS_BLOCK], w.data, X.x + t * LMS_BLOCK, X.n_taps)
        for t in range(X.n_blocked, X.count):
            output[t] = dot(X.x + t * X.stride, w.data, X.n_taps)
    return all_finite(output)


cdef struct LmsRule:  # w = kept * w + step * error * x
    double step_size, kept
    bint normalised  # then step = step_size / (eps + max(|x|^2, floor * the mean of |x|^2 so far))
    double eps, floor


cdef struct LmsRecord:  # what a stream has held so far
    double initial_norm, largest_target, total_energy, count


cdef inline double lms_step(const LmsRule* rule, LmsRecord* record, double energy) noexcept nogil:
    if not rule.normalised:
        return rule.step_size
    record.total_energy += energy
    record.count += 1
    cdef double scale = rule.eps * record.count + max(energy * record.count, rule.floor * record.total_energy)
    return rule.step_size * record.count / scale if scale > 1e-250 else 0


cdef inline bint learned_noise(
    const LmsRule* rule, const LmsRecord* record, double energy, double error
) noexcept nogil:
    """Whether the input has become far louder, and shows that the weights do worse than none."""
    if not (rule.floor and rule.step_size < 2 and fabs(error) > LMS_LOUD_ERROR * record.largest_target):
        return False
    cdef double count = record.count
    return energy * count * count > (LMS_ONSET * count + LMS_EARLY_ONSET) * record.total_energy > 0


cdef inline bint blows_up(
    const LmsRule* rule, const LmsRecord* record, double step, double energy, double error
) noexcept nogil:
    """Whether an update overshoots so far that it enlarges an error, to far more than any target."""
    cdef double growth = step * energy - rule.kept
    if growth <= 1:
        return False
    cdef double usual = record.largest_target + record.initial_norm * sqrt(energy)
    return not (isfinite(energy) and fabs(error) * growth <= LMS_BLOWN_UP * usual)


cdef struct LmsRun:
    Windows X
    LmsRule rule
    LmsRecord record
    double* w
    const double* targets
    double* outputs
    double* errors


cdef bint lms_by_samples(LmsRun* run, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """The textbook loop. False if it blows up."""
    cdef const double* x
    cdef double* w = run.w
    cdef double energy, step, error, kept = run.rule.kept
    cdef vec gain, products, squares, window
    cdef Py_ssize_t t, k, n = run.X.n_taps, last = padded(n) - LANES
    for t in range(start, stop):
        x = run.X.x + t * run.X.stride
        window = load_first(x + last, n - last)
        products, squares = window * load(w + last), window * window
        for k in range(last // LANES):
            products += load(x + k * LANES) * load(w + k * LANES)
            squares += load(x + k * LANES) * load(x + k * LANES)
        run.outputs[t], energy = total(products), total(squares)
        run.errors[t] = error = run.targets[t] - run.outputs[t]
        run.record.largest_target = max(run.record.largest_target, fabs(run.targets[t]))
        if learned_noise(&run.rule, &run.record, energy, error):
            memset(w, 0, n * sizeof(double))
            run.outputs[t], run.errors[t], error = 0, run.targets[t], run.targets[t]
        step = lms_step(&run.rule, &run.record, energy)
        if blows_up(&run.rule, &run.record, step, energy, error):
            return False
        gain = splat(step * error)
        for k in range(last // LANES):
            store(w + k * LANES, gain * load(x + k * LANES) + load(w + k * LANES) * kept)
        store(w + last, gain * window + load(w + last) * kept)
    return True


cdef struct Overlaps:  # between the windows x_i of a block; the last entries start the next block
    double[LMS_BLOCK + 1][2 * LMS_BLOCK] later  # later[i][LMS_BLOCK + k] = x_i . x_(i + 1 + k), after zeros
    double[LMS_BLOCK + 1] energies  # x_i . x_i
    double turnover  # the energy that has slid through these sums, and left its rounding errors


cdef void restart_overlaps(Overlaps* overlaps, const double* x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(LMS_BLOCK):
        overlaps.later[LMS_BLOCK][LMS_BLOCK + k] = dot(x, x + 1 + k, n)
    overlaps.energies[LMS_BLOCK], overlaps.turnover = dot(x, x, n), 0


cdef inline void slide_overlaps(Overlaps* overlaps, const double* x, Py_ssize_t n) noexcept nogil:
    """From one window to the next, each sum gains one product and loses one."""
    cdef vec near = load(&overlaps.later[LMS_BLOCK][LMS_BLOCK])
    cdef vec far = load(&overlaps.later[LMS_BLOCK][LMS_BLOCK + LANES])
    cdef double energy = overlaps.energies[LMS_BLOCK]
    cdef Py_ssize_t i
    for i in range(LMS_BLOCK + 1):
        store(&overlaps.later[i][LMS_BLOCK], near)
        store(&overlaps.later[i][LMS_BLOCK + LANES], far)
        overlaps.energies[i] = energy
        if i < LMS_BLOCK:
            near += load(x + i + n + 1) * x[i + n] - load(x + i + 1) * x[i]
            far += load(x + i + n + 1 + LANES) * x[i + n] - load(x + i + 1 + LANES) * x[i]
            energy += x[i + n] * x[i + n] - x[i] * x[i]


cdef inline void settle_errors(
    double* errors, const Overlaps* overlaps, const double* steps
) noexcept nogil:
    """In order of i, errors[m] -= errors[i] * steps[i] * x_i . x_m for each m > i."""
    cdef vec near = load(errors), far = load(errors + LANES), settled
    cdef Py_ssize_t i
    for i in range(LANES):
        settled = splat_lane(near, i)
        near -= settled * (load(&overlaps.later[i][LMS_BLOCK - 1 - i]) * steps[i])
        far -= settled * (load(&overlaps.later[i][LMS_BLOCK - 1 - i + LANES]) * steps[i])
    for i in range(LANES - 1):
        far -= splat_lane(far, i) * (load(&overlaps.later[LANES + i][LMS_BLOCK - 1 - i]) * steps[LANES + i])
    store(errors, near)
    store(errors + LANES, far)


cdef inline double largest_in_block(const double* values) noexcept nogil:
    return largest_lane(larger(magnitude(load(values)), magnitude(load(values + LANES))))


cdef bint lms_by_blocks(LmsRun* run) noexcept nogil:
    """The same updates, a block at a time. False if they blow up.

    With w the weights before the block, a = kept, and e_i the error over a^i,
    e_i = d_i / a^i - w . x_i - the sum over j < i of e_j (step_j / a) x_j . x_i.
    So only that short sum waits for earlier errors.
    """
    cdef LmsRule rule = run.rule
    cdef LmsRecord record
    cdef Overlaps overlaps
    cdef double[LMS_BLOCK + 1] decay, growth
    cdef double[LMS_BLOCK] errors, steps, gains
    cdef const double* x
    cdef const double* d
    cdef double energy, most_step, most_energy
    cdef vec output
    cdef bint is_exact
    cdef Py_ssize_t block, t, i, half, n = run.X.n_taps
    decay[0] = growth[0] = 1
    for i in range(LMS_BLOCK):
        decay[i + 1], growth[i + 1] = decay[i] * rule.kept, growth[i] / rule.kept
        steps[i] = rule.step_size / rule.kept
    most_step = steps[0]
    memset(&overlaps, 0, sizeof(Overlaps))
    restart_overlaps(&overlaps, run.X.x, n)
    for block in range(run.X.n_blocked // LMS_BLOCK):
        t, record = block * LMS_BLOCK, run.record
        x, d = run.X.x + t, run.targets + t
        slide_overlaps(&overlaps, x, n)
        block_outputs(errors, run.w, x, n)
        most_energy = largest_in_block(overlaps.energies)
        overlaps.turnover += most_energy
        if rule.normalised:
            for i in range(LMS_BLOCK):
                energy = max(overlaps.energies[i], 1e-20 * overlaps.turnover)  # rounding can leave 0 or less
                steps[i] = lms_step(&rule, &record, energy) * growth[1]
            most_step = largest_in_block(steps)
        for half in range(2):
            i = half * LANES
            store(&errors[i], load(d + i) * load(&growth[i]) - load(&errors[i]))
        settle_errors(errors, &overlaps, steps)
        # The sums' rounding errors could show, as when a loud signal has just stopped.
        is_exact = most_step * overlaps.turnover <= LMS_MOST_TURNOVER and isfinite(overlaps.turnover)
        if not is_exact or (rule.floor and largest_in_block(errors) > LMS_LOUD_ERROR * record.largest_target):
            if not lms_by_samples(run, t, t + LMS_BLOCK):
                return False
            restart_overlaps(&overlaps, x + LMS_BLOCK, n)
            continue
        for half in range(2):
            i = half * LANES
            store(&gains[i], load(&errors[i]) * (load(&steps[i]) * decay[LMS_BLOCK]))
            output = load(d + i) - load(&errors[i]) * load(&decay[i])
            store(run.outputs + t + i, output)
            store(run.errors + t + i, load(d + i) - output)
        if rule.kept == 1:  # as a constant, it saves a product
            block_update(run.w, 1, gains, x, n)
        else:
            block_update(run.w, decay[LMS_BLOCK], gains, x, n)
        record.largest_target = max(record.largest_target, largest_in_block(d))
        run.record = record
        if most_step * most_energy > 1 + rule.kept:
            for i in range(LMS_BLOCK):
                if blows_up(&rule, &record, steps[i] * rule.kept, overlaps.energies[i], run.errors[t + i]):
                    return False
    return True


def adapt_lms(
    const double[::1] samples, bint signal, const double[::1] targets, double[::1] outputs,
    double[::1] errors, double[::1] weights, double[::1] record, rule,
):
    """Update `weights` and `record` by an LmsRule, and write outputs and errors. False on failure."""
    cdef LmsRun run
    cdef bint sound
    if record.shape[0] * sizeof(double) != sizeof(LmsRecord):
        raise ValueError("The filter's state is not that of an LMS filter.")
    run.X = windows_of(samples, signal, weights.shape[0], targets.shape[0])
    run.rule = LmsRule(rule[0], rule[1], rule[2], rule[3], rule[4])
    cdef Scratch w = Scratch(padded(run.X.n_taps) + LANES)
    run.w, run.targets, run.outputs, run.errors = w.data, &targets[0], &outputs[0], &errors[0]
    with nogil:
        memcpy(&run.record, &record[0], sizeof(LmsRecord))
        copy_taps(&run.X, run.w, &weights[0])
        sound = run.X.n_blocked == 0 or lms_by_blocks(&run)
        sound = sound and lms_by_samples(&run, run.X.n_blocked, run.X.count)
        copy_taps(&run.X, &weights[0], run.w)
        memcpy(&record[0], &run.record, sizeof(LmsRecord))
    return sound and isfinite(run.record.total_energy) and all_finite(weights)
