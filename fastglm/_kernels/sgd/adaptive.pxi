# The default rule's loop over rows.
#
# Needs sgd/classes, sgd/head, sgd/rows, sgd/single, sgd/stage, sgd/state, sgd/work.

cdef enum:
    FIRST_ROWS = 256  # are tallied even if they have been seen before

cdef double MOST_GAIN = 2.0**200
LARGEST_GAIN = MOST_GAIN


cdef Py_ssize_t learn_adaptively(Pass* run, Work* work, Py_ssize_t i) noexcept nogil:
    """Learn from row i on. Return the next, at the end or if it needs a pause: see `run_pass`."""
    cdef Model* model = &run.model
    cdef Counters* counters = model.counters
    cdef Py_ssize_t stop
    cdef bint is_new, fades = model.rule.half_life < INFINITY
    while i < run.stop and counters.gain <= MOST_GAIN and isfinite(run.loss):
        is_new = run.visit != LATER_VISIT or counters.rows < FIRST_ROWS or fades
        work.tallies = is_new and not (counters.is_sampled and run.visit == FIRST_SHUFFLED_VISIT)
        stop = min(run.stop, i + <Py_ssize_t>max(1.0, min(counters.next_tick - counters.rows, LONGEST_TICK)))
        if model.n_outputs == 1:
            learn_single(run, work, &i, stop)
        else:
            learn_classes(run, work, &i, stop)
        add_to_counters(&work.entries, counters)
        if i < stop:
            break
        if counters.rows and counters.rows >= counters.next_tick:
            if not tick(model, is_new, run.visit):
                run.loss = NAN
            if counters.rows == counters.last_revision:
                work.n_aligned = count_aligned(model, run.X.n_dense)
            if counters.is_wide and is_spread(run):
                break
    return i
