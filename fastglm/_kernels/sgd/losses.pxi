# What a row tells stochastic gradient descent: its loss, the slope, and how far a step may follow it.
#
# Needs glm/losses, simd/vectors.

cpdef enum:  # losses that have no family, all functions of a gap that is clipped at zero
    HINGE = 16, SQUARED_HINGE, MODIFIED_HUBER  # the gap is shape - y z
    INSENSITIVE, SQUARED_INSENSITIVE           # the gap is |z - y| - shape


cdef extern from "simd.h":
    ctypedef void own_void "FLAT APART void"
    ctypedef void flat_void "FLAT void"
    ctypedef void apart_void "APART void"


cdef struct Reply:
    vec loss, slope
    vec bound  # a curvature high enough that a Newton step with it cannot overshoot this row's target


cdef inline Reply hinge_reply(double margin, vec y, vec z) noexcept nogil:
    """A gap of zero counts, or the perceptron would never start."""
    cdef vec zero = splat(0), gap = margin - y * z
    return Reply(larger(gap, zero), if_less(gap, zero, zero, -y), splat(1))


cdef inline Reply gap_reply(const Loss* loss, vec y, vec z) noexcept nogil:
    cdef vec zero = splat(0), gap = loss.shape - y * z, sign = -y, bound = splat(1)
    cdef Terms terms
    if loss.family >= INSENSITIVE:
        gap, sign = magnitude(z - y) - loss.shape, if_less(z, y, splat(-1), splat(1))
        bound = reciprocal(larger(magnitude(z - y), splat(1e-300)))
    gap = larger(gap, zero)
    if loss.family == INSENSITIVE:
        return Reply(gap, if_less(zero, gap, sign, zero), bound)
    terms = huber_terms(2 if loss.family == MODIFIED_HUBER else 1e300, IDENTITY, zero, gap)
    return Reply(terms.loss * 2.0, terms.slope * sign * 2.0, splat(2))


cdef apart_void write_reply(const Loss* loss, vec y, vec z, Reply* reply) noexcept nogil:
    if loss.family > HINGE:
        reply[0] = gap_reply(loss, y, z)
        return
    cdef Terms terms = loss_terms(loss, y, z)
    if loss.link == LOG:  # the curvature at the larger of y and the mean, so that z moves by less than 1
        terms.expected += larger(-terms.slope, splat(0))
    reply[0] = Reply(terms.loss, terms.slope, terms.expected)


cdef inline vec logistic_slope(vec y, vec z) noexcept nogil:
    """1 / (1 + exp(-z)) - y, by a shorter chain of operations than `vec_exp` would give.

    With -z = k log(2) + r, Pade's exp(r) = (even + odd) / (even - odd) is exact to rounding, and shares the
    one division.
    """
    if any_less(splat(300), magnitude(z)):  # a branch is no link in the chain
        z = larger(smaller(z, splat(300)), splat(-300))
    cdef vec shift = splat(6755399441055744.0)  # adding it rounds to an integer
    cdef vec rounded = z * -1.4426950408889634 + shift
    cdef vec r = (shift - rounded) * 0.6931471805599453 - z
    cdef vec r2 = r * r
    cdef vec even = (r2 * (5.0 / 44) + 1.0) + (r2 * r2) * (r2 * (1.0 / 665280) + 1.0 / 792)
    cdef vec odd = (r * 0.5 + r2 * (r * (1.0 / 66))) + (r2 * r2) * (r * (1.0 / 15840))
    cdef vec yes = even - odd, no = even + odd, scale = power_of_two(rounded)
    return (yes * (1.0 - y) - no * (scale * y)) / (yes + scale * no)


cdef inline Reply reply_to(const Loss* loss, vec y, vec z) noexcept nogil:
    """The three common losses are inlined, since the next row waits for their slope."""
    cdef Terms terms
    if loss.family == BINOMIAL:
        return Reply(logistic_terms(y, z).loss, logistic_slope(y, z), splat(0.25))
    if loss.family == TWEEDIE and loss.shape == 0:
        terms = tweedie_terms(0, IDENTITY, y, z)
        return Reply(terms.loss, terms.slope, splat(1))
    if loss.family == HINGE:
        return hinge_reply(loss.shape, y, z)
    cdef Reply reply
    write_reply(loss, y, z, &reply)
    return reply


cdef inline bint is_robust(const Loss* loss) noexcept nogil:
    """Whether the slope has a limit while z has the units of y."""
    return loss.family == HUBER or loss.family == INSENSITIVE


cdef inline bint can_diverge(const Loss* loss) noexcept nogil:
    """Whether the slope grows without limit."""
    return loss.family == TWEEDIE or loss.family == SQUARED_HINGE or loss.family == SQUARED_INSENSITIVE
