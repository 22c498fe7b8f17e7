# The elastic net of one target after another, on one Gram matrix: see `solvers/proximal/many_targets.py`.
#
# Needs coordinate/coordinates, coordinate/descent, coordinate/gram, coordinate/penalties, simd/vectors.

cpdef enum:  # what is found of each target besides its coefficients
    OBJECTIVE
    EXCESS  # over the minimum: what descent has left, and the rounding of the Gram matrix
    DUALITY_GAP
    CYCLES
    N_FINDINGS

cdef enum:
    MOST_LANE_SWEEPS = 30
    LARGEST_IN_LANES = 256  # coefficients, beyond which the targets have too few non-zeros in common


def solve_targets(
    GramModel model, const double[:, :] pulls, const double[::1] null_losses, double share, Descent run,
    double[:, :] solutions, double[:, :] findings,
):
    """Minimise null_loss - pull'w + w'Hw / 2 plus the penalty, for each column of `pulls`.

    The model has no intercept. Descent may leave a `share` of the objective.
    """
    cdef Py_ssize_t j, t, lane, size = model.size, n_targets = pulls.shape[1]
    cdef Scratch memory = Scratch(2 * size * LANES)
    cdef double* starts = memory.data  # by coefficient and lane
    cdef double* gradients = starts + size * LANES
    cdef double value, length, penalty, gap
    with nogil:
        for t in range(n_targets):
            if t % LANES == 0:
                for j in range(size):
                    for lane in range(LANES):
                        starts[j * LANES + lane] = 0
                        gradients[j * LANES + lane] = -pulls[j, min(t + lane, n_targets - 1)]
                sweep_in_lanes(model, starts, gradients)
            model.face.clear()
            model.restart()
            value = null_losses[t]
            for j in range(model.first, size):
                model.w[j] = starts[j * LANES + t % LANES]
                model.gradient[j] = gradients[j * LANES + t % LANES]
                value += model.w[j] * (model.gradient[j] - pulls[j, t]) / 2
            value = max(value + model.penalty.value(model.w), 0.0)
            run.begin(share * value)
            model.descend(run, INFINITY)
            value = max(value - run.gained, 0.0)
            length, penalty = 0, model.penalty.value(model.w)
            for j in range(model.first, size):
                solutions[j, t] = model.w[j]
                length += fabs(model.w[j]) * model.lengths[j]
            gap = penalty + dual_shortfall(model, max(value - penalty, 0.0))
            findings[<int>OBJECTIVE, t], findings[<int>DUALITY_GAP, t] = value, min(gap, value)
            findings[<int>EXCESS, t] = run.left + GRAM_ROUNDING * length * length
            if not run.is_within(1) or (model.has_valley() and not model.penalty.alpha):
                findings[<int>EXCESS, t] = INFINITY
            findings[<int>CYCLES, t] = run.n_steps


cdef void sweep_in_lanes(GramModel model, double* w, double* gradients) noexcept nogil:
    """A start for LANES targets at once: sweeps until no coefficient comes or goes in any of them."""
    cdef Py_ssize_t j, k, _, size = model.size
    cdef double alpha = model.penalty.alpha
    cdef vec old, new, strength, pull, step, zero = splat(0), changes
    for _ in range(MOST_LANE_SWEEPS if size <= LARGEST_IN_LANES else 0):
        changes = zero
        for j in range(model.first, size):
            if not model.diagonal[j]:
                continue
            old, strength = load(w + j * LANES), splat(alpha * model.penalty.factors[j])
            pull = old * model.diagonal[j] - load(gradients + j * LANES)
            new = pull - larger(smaller(pull, strength), -strength)
            new *= splat(1 / (model.diagonal[j] + alpha * model.penalty.ridges[j]))
            new = larger(smaller(new, splat(model.penalty.upper[j])), splat(model.penalty.lower[j]))
            step = new - old
            if any_less(zero, magnitude(step)):
                changes += if_less(zero, new * old, zero, magnitude(step))
                store(w + j * LANES, new + zero)  # never minus zero
                for k in range(size):
                    store(gradients + k * LANES, load(gradients + k * LANES) + step * model.H[j * size + k])
        if not any_less(zero, changes):
            return


cdef double dual_shortfall(GramModel model, double loss) noexcept nogil:
    """The duality gap less the penalty, as in `solvers/proximal/kkt.py`, for bounds that are 0 or infinite.

    The dual point is c times the residuals, with c as large as the penalty's conjugate allows.
    """
    cdef Py_ssize_t j
    cdef double pull, strength, best, c = 1, shortfall = 0
    for j in range(model.first, model.size):
        pull, strength = -model.slope(j), model.penalty.alpha * model.penalty.factors[j]
        if fabs(c * pull) > strength > 0 and not model.penalty.ridges[j] and model.penalty.clip(j, pull):
            c = strength / fabs(pull)
    for j in range(model.first, model.size):
        pull = -c * model.slope(j)
        best = model.penalty.minimiser(j, 0, pull, model.w[j])
        shortfall += pull * (best - model.w[j]) - model.penalty.rise(j, 0, best)
    return loss * (1 - c) ** 2 + shortfall
