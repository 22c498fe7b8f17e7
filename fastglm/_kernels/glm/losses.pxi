# Each family's loss, half its unit deviance, and the first two derivatives in the linear predictor z.
#
# Needs simd/vectors.

from libc.math cimport erfc

cpdef enum:  # families
    TWEEDIE, BINOMIAL, NEGATIVE_BINOMIAL, HUBER, SOFTMAX

cpdef enum:  # links
    IDENTITY, LOG, LOGIT, PROBIT, CLOGLOG, INVERSE

cpdef enum:  # curvatures
    OBSERVED  # the second derivative
    EXPECTED  # its mean over y: Fisher's information
    POSITIVE  # the second derivative, raised where a Newton step would climb or have no end


cdef struct Loss:
    int family, link
    double shape  # Tweedie's power, the negative binomial's theta, Huber's delta


cdef struct Terms:
    vec loss, slope, observed, expected


cdef struct Mean:
    vec value
    vec first  # its derivative in z
    vec bend   # its second derivative over its first


cdef struct Chance:  # a probability p, in forms that stay accurate near zero
    vec log
    vec hazard  # |dp/dz| / p


cdef inline Loss loss_from(tuple code) except *:
    return Loss(code[0], code[1], code[2])


cdef inline vec vec_power(vec x, double power) noexcept nogil:
    return vec_exp(vec_log(x) * power)


cdef inline vec times_log(vec y, vec x) noexcept nogil:
    """y * log(x), and zero where y is zero."""
    return if_less(splat(0), y, y * vec_log(x), splat(0))


cdef inline vec log_of(vec x, vec excess) noexcept nogil:
    """log(x), with the digits that `excess`, x - 1, keeps near 1. log1p would lose all of an x near 0."""
    return vec_log(x) + (excess - (x - 1.0)) / larger(x, splat(1))


cdef inline vec normal_density(vec z) noexcept nogil:
    return vec_exp(z * z * -0.5) * 0.3989422804014327


cdef inline vec normal_cdf(vec z) noexcept nogil:
    cdef double[LANES] lanes
    cdef int lane
    store(lanes, z * -0.7071067811865476)
    for lane in range(LANES):
        lanes[lane] = erfc(lanes[lane])
    return load(&lanes[0]) * 0.5


cdef inline Mean mean_of(int link, vec z) noexcept nogil:
    cdef vec t, series
    if link == IDENTITY:
        return Mean(z, splat(1), splat(0))
    if link == LOG:
        t = vec_exp(z)
        return Mean(t, t, splat(1))
    if link == LOGIT:
        t = reciprocal(vec_exp(-z) + 1.0)
        return Mean(t, t * (1.0 - t), 1.0 - t * 2.0)
    if link == PROBIT:
        return Mean(normal_cdf(z), normal_density(z), -z)
    if link == CLOGLOG:  # 1 - exp(-t), by its series where that would cancel
        t = vec_exp(smaller(z, splat(300)))
        series = t * (1.0 - t * (0.5 - t * (1.0 / 6 - t * (1.0 / 24 - t * (1.0 / 120 - t * (1.0 / 720))))))
        return Mean(if_less(t, splat(0.01), series, 1.0 - vec_exp(-t)), vec_exp(z - t), 1.0 - t)
    t = reciprocal(z)
    return Mean(t, -t * t, t * -2.0)


cdef inline Terms logistic_terms(vec y, vec z) noexcept nogil:
    cdef vec zero = splat(0), small = vec_exp(-magnitude(z))
    cdef vec likelier = reciprocal(small + 1.0)
    cdef vec rarer = small * likelier
    cdef vec wrong = if_less(z, zero, y, 1.0 - y)  # the share of y on the rarer side
    cdef vec slope = if_less(z, zero, rarer - wrong, wrong - rarer)
    return Terms(vec_log1p(small) + wrong * magnitude(z), slope, rarer * likelier, rarer * likelier)


cdef inline Chance normal_chance(vec z) noexcept nogil:
    """The normal distribution at z; far in the lower tail, from the series for Mills' ratio."""
    cdef vec tail = normal_cdf(-magnitude(z)), u = reciprocal(z * z)
    cdef vec series = 1.0 - u * (1.0 - u * (3.0 - u * (15.0 - u * (105.0 - u * 945.0))))
    cdef vec hazard = normal_density(z) / if_less(z, splat(0), tail, 1.0 - tail)
    hazard = if_less(z, splat(-30), -z / series, hazard)
    cdef vec log_tail = z * z * -0.5 - vec_log(hazard * 2.5066282746310002)
    return Chance(if_less(z, splat(0), log_tail, vec_log1p(-tail)), hazard)


cdef inline Terms cloglog_terms(vec y, vec z) noexcept nogil:
    """-y log(mean) + (1 - y) t, where t = exp(z) and the mean is 1 - exp(-t)."""
    cdef Mean mean = mean_of(CLOGLOG, z)
    cdef vec hazard = mean.first / mean.value, t = vec_exp(smaller(z, splat(300))), no = (1.0 - y) * t
    t = smaller(t, splat(1000))  # beyond which the hazard has underflowed, and must not be scaled up again
    cdef vec observed = no + y * hazard * (hazard + t - 1.0)
    return Terms(no - y * vec_log(mean.value), no - y * hazard, observed, hazard * t)


cdef inline Terms binomial_terms(int link, vec y, vec z) noexcept nogil:
    """-y log(mean) - (1 - y) log(1 - mean)."""
    cdef Chance yes, no
    cdef Mean mean
    if link == CLOGLOG:
        return cloglog_terms(y, z)
    if link == PROBIT:
        yes, no, mean.bend = normal_chance(z), normal_chance(-z), -z
    else:
        mean = mean_of(link, z)
        yes = Chance(vec_log(mean.value), mean.first / mean.value)
        no = Chance(vec_log1p(-mean.value), mean.first / (1.0 - mean.value))
    cdef vec slope = (1.0 - y) * no.hazard - y * yes.hazard
    cdef vec observed = slope * mean.bend + y * yes.hazard * yes.hazard + (1.0 - y) * no.hazard * no.hazard
    return Terms(-y * yes.log - (1.0 - y) * no.log, slope, observed, yes.hazard * no.hazard)


cdef inline Terms through_mean(vec loss, vec y, Mean mean, vec gain, vec growth) noexcept nogil:
    """The chain rule, for a variance function V: gain is mean' / V, and growth is (log V)' in z."""
    cdef vec slope = (mean.value - y) * gain, expected = mean.first * gain
    return Terms(loss, slope, expected + slope * (mean.bend - growth), expected)


cdef inline vec tweedie_constant(double power, vec y) noexcept nogil:
    return vec_power(larger(y, splat(0)), 2 - power) * (1 / ((1 - power) * (2 - power)))


cdef inline Terms compound_terms(double power, vec y, vec z) noexcept nogil:
    """For a power between 1 and 2 and the log link. Near 2, a y of 0 has a loss after its mean underflows."""
    cdef vec rising = vec_exp(z * (2 - power)), zero = splat(0)
    cdef vec falling = if_less(zero, y, y * vec_exp(z * (1 - power)), zero)
    cdef vec loss = tweedie_constant(power, y) + rising * (1 / (2 - power)) + falling * (1 / (power - 1))
    return Terms(loss, rising - falling, rising * (2 - power) + falling * (power - 1), rising)


cdef inline Terms tweedie_terms(double power, int link, vec y, vec z) noexcept nogil:
    """V = mean**power: Gaussian 0, Poisson 1, Gamma 2, inverse Gaussian 3."""
    cdef Mean mean = mean_of(link, z)
    cdef vec loss, scale, mu = mean.value  # scale is mean / V
    if power == 0:
        return through_mean((mu - y) * (mu - y) * 0.5, y, mean, mean.first, splat(0))
    cdef vec rate = splat(1) if link == LOG else mean.first / mu
    if power == 1 and link == LOG and not any_less(splat(0), magnitude(y * y - y)):  # rare events need no log
        scale, loss = splat(1), mu - y * z - y
    elif power == 1:
        scale, loss = splat(1), times_log(y, y / mu) - y + mu
    elif power == 2:
        scale = reciprocal(mu)
        loss = y * scale - 1.0 - vec_log(y * scale)
    else:
        scale = vec_exp((z if link == LOG else vec_log(mu)) * (1 - power))
        loss = tweedie_constant(power, y) + scale * (mu * (1 / (2 - power)) - y * (1 / (1 - power)))
    return through_mean(if_less(splat(0), mu, loss, splat(NAN)), y, mean, rate * scale, rate * power)


cdef inline Terms negative_binomial_terms(double theta, int link, vec y, vec z) noexcept nogil:
    """V = mean + mean**2 / theta."""
    cdef Mean mean = mean_of(link, z)
    cdef vec mu = mean.value
    cdef vec rate = mean.first / mu, share = reciprocal(mu + theta)
    # The loss is y log(y / mu) - (y + theta) log(ratio), regrouped so that large counts do not cancel.
    cdef vec ratio = (y + theta) * share, y_share = reciprocal(y + theta)
    cdef vec odds = y * y_share * ((mu + theta) / mu), excess = (y - mu) / mu * (theta * y_share)
    cdef vec loss = if_less(splat(0), y, y * log_of(odds, excess), splat(0))
    loss -= log_of(ratio, (y - mu) * share) * theta
    loss = if_less(splat(0), mu, loss, splat(NAN))
    return through_mean(loss, y, mean, rate * share * theta, rate * (mu * share + 1.0))


cdef inline Terms huber_terms(double delta, int link, vec y, vec z) noexcept nogil:
    """Squared within delta and linear beyond. `expected` is the weight of reweighted least squares."""
    cdef Mean mean = mean_of(link, z)
    cdef vec residual = mean.value - y, limit = splat(delta), square = mean.first * mean.first
    cdef vec held = larger(smaller(residual, limit), -limit), size = magnitude(residual)
    cdef vec observed = if_less(limit, size, splat(0), square) + held * mean.first * mean.bend
    cdef vec expected = square * limit / larger(size, limit)
    return Terms(held * (residual - held * 0.5), held * mean.first, observed, expected)


cdef inline Terms loss_terms(const Loss* loss, vec y, vec z) noexcept nogil:
    """The terms of LANES rows. The loss is not finite where the mean is outside the family's domain."""
    if loss.family == BINOMIAL and loss.link == LOGIT:
        return logistic_terms(y, z)
    if loss.family == TWEEDIE and loss.link == LOG and 1 < loss.shape < 2:
        return compound_terms(loss.shape, y, z)
    # Where exp would leave the range of doubles, a loss that is not huge is straight.
    cdef bint has_exp = loss.link == LOG or (loss.link == CLOGLOG and loss.family == BINOMIAL)
    cdef vec held = larger(smaller(z, splat(600)), splat(-600)) if has_exp else z
    cdef Terms terms
    if loss.family == BINOMIAL:
        terms = binomial_terms(loss.link, y, held)
    elif loss.family == TWEEDIE:
        terms = tweedie_terms(loss.shape, loss.link, y, held)
    elif loss.family == HUBER:
        terms = huber_terms(loss.shape, loss.link, y, held)
    else:
        terms = negative_binomial_terms(loss.shape, loss.link, y, held)
    terms.loss += terms.slope * (z - held)
    return terms


cdef void softmax(double* z, Py_ssize_t count, Py_ssize_t width, double* tops, double* sums) noexcept nogil:
    """Turn padded rows of z into probabilities. Write each row's largest z, and its sum(exp(z - top)).

    Each stage takes all the rows, so that the processor can overlap them.
    """
    cdef Py_ssize_t i, k, stride = padded(width), last = stride - LANES
    cdef vec places = load(&LANE_NUMBERS[0]), left = splat(width - last), ending, each
    cdef double* row
    for i in range(count):
        row = z + i * stride
        each = if_less(places, left, load(row + last), splat(-INFINITY))
        for k in range(last // LANES):
            each = larger(each, load(row + k * LANES))
        tops[i] = largest_lane(each)
    for i in range(count):
        row, each = z + i * stride, splat(tops[i])
        for k in range(stride // LANES):
            store(row + k * LANES, vec_exp(load(row + k * LANES) - each))
    for i in range(count):
        row = z + i * stride
        each = ending = if_less(places, left, load(row + last), splat(0))
        for k in range(last // LANES):
            each += load(row + k * LANES)
        sums[i] = total(each)
        each = splat(1 / sums[i])
        for k in range(last // LANES):
            store(row + k * LANES, load(row + k * LANES) * each)
        store(row + last, ending * each)
