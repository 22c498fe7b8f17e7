# Once the columns' statistics are settled, a few sums carry the centres' part in every product and step.
# Sparse rows then need no centring. The sums weigh a column by 1 / (stiffness + ridge).
#
# Needs sgd/state, sgd/steps, simd/vectors.

cdef struct Centres:
    bint carried
    double product    # of the centres and the pulls
    double length     # of the centres and themselves
    double pull, lag  # what the records have yet to lose, for each unit of their centres


cdef bint can_carry_centres(const Model* model) noexcept nogil:
    """Products must be linear in the pulls, and no centre so far out that the sums would lose its spread."""
    cdef const double* record
    cdef Py_ssize_t k
    if model.tallies or model.n_outputs > 1 or not is_linear(model):
        return False
    for k in range(<Py_ssize_t>model.clock.n_centred):
        record = model.records + model.centred[k] * model.record_size
        if record[CENTRE] * record[CENTRE] * model.clock.tallied > 1e3 * record[SQUARES]:
            return False
    return model.clock.n_centred > 0


cdef apart_void settle_centres(const Model* model, Centres* centres) noexcept nogil:
    """Bring the records up to date, and work out the sums afresh."""
    cdef Py_ssize_t k
    cdef double* record
    cdef double scaled
    centres.product = centres.length = 0
    for k in range(<Py_ssize_t>model.clock.n_centred if centres.carried else 0):
        record = model.records + model.centred[k] * model.record_size
        add_pair(record + PULLS, centres.pull, centres.lag, -record[CENTRE])
        scaled = record[CENTRE] / (record[STIFFNESS] + model.clock.now.ridge)
        centres.product += scaled * record[PULLS]
        centres.length += scaled * record[CENTRE]
    centres.pull = centres.lag = 0
