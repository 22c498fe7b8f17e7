# Forward-backward and Viterbi on one sequence. Each token has a row of `width` numbers, one a label.
#
# Needs linalg/tiles, simd/vectors.

from libc.math cimport exp, log

cdef enum:
    # While the transition weights span no more than this, what scaled probabilities lose cannot matter.
    WIDEST_SCALED_SPAN = 200


cdef struct Links:  # the transitions
    Py_ssize_t n_labels, width
    bint in_logs
    double shift     # otherwise the tables hold exp(weight - shift)
    double* forward  # [from][to], padded with zeros
    double* backward  # [to][from]


cdef struct Lattice:
    Py_ssize_t length
    double* scores  # padded with minus infinity
    double* before  # each label's weight given the tokens up to this one
    double* after   # given the tokens from this one on
    double* beliefs  # given the earlier tokens alone; in the end, given all
    double* spare   # one row


cdef struct Blend:  # factors[k * step] * row rows[k] of a table, for k < count; row k if rows is NULL
    const double* factors
    Py_ssize_t step
    const int32_t* rows
    Py_ssize_t count


cdef inline void blend_strip(
    double* out, const double* table, Py_ssize_t width, Blend blend, int n_vectors
) noexcept nogil:
    cdef vec[6] sums
    cdef const double* row
    cdef Py_ssize_t k, v
    for v in range(n_vectors):
        sums[v] = splat(0)
    for k in range(blend.count):
        row = table + (blend.rows[k] if blend.rows else k) * width
        for v in range(n_vectors):
            sums[v] += splat(blend.factors[k * blend.step]) * load(row + v * LANES)
    for v in range(n_vectors):
        store(out + v * LANES, sums[v])


cdef inline void blend_rows(double* out, const double* table, Py_ssize_t width, Blend blend) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j + 6 * LANES <= width:
        blend_strip(out + j, table + j, width, blend, 6)
        j += 6 * LANES
    if j + 3 * LANES <= width:
        blend_strip(out + j, table + j, width, blend, 3)
        j += 3 * LANES
    while j < width:
        blend_strip(out + j, table + j, width, blend, 1)
        j += LANES


cdef inline void share_strip(
    const double* row, double* table, Py_ssize_t width, Blend blend, bint squared, int n_vectors
) noexcept nogil:
    cdef vec[6] strip
    cdef double factor
    cdef double* out
    cdef Py_ssize_t k, v
    for v in range(n_vectors):
        strip[v] = load(row + v * LANES)
    for k in range(blend.count):
        factor, out = blend.factors[k * blend.step], table + blend.rows[k] * width
        factor *= factor if squared else 1
        for v in range(n_vectors):
            store(out + v * LANES, load(out + v * LANES) + strip[v] * factor)


cdef inline void share_row(
    const double* row, double* table, Py_ssize_t width, Blend blend, bint squared
) noexcept nogil:
    """The transpose of blend_rows: add `row` to rows of the table, times the factors or their squares."""
    cdef Py_ssize_t j = 0
    while j + 6 * LANES <= width:
        share_strip(row + j, table + j, width, blend, squared, 6)
        j += 6 * LANES
    if j + 3 * LANES <= width:
        share_strip(row + j, table + j, width, blend, squared, 3)
        j += 3 * LANES
    while j < width:
        share_strip(row + j, table + j, width, blend, squared, 1)
        j += LANES


cdef inline double row_peak(const double* row, Py_ssize_t width) noexcept nogil:
    cdef vec most = load(row)
    cdef Py_ssize_t v
    for v in range(1, width // LANES):
        most = larger(most, load(row + v * LANES))
    return largest_lane(most)


cdef inline double exponentiate(double* row, Py_ssize_t width) noexcept nogil:
    """Replace a row by exp(row - peak), and return the peak."""
    cdef double peak = row_peak(row, width)
    cdef Py_ssize_t v
    for v in range(width // LANES):
        store(row + v * LANES, vec_exp(load(row + v * LANES) - peak))
    return peak


cdef inline void scale_row(double* row, double factor, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(width // LANES):
        store(row + v * LANES, load(row + v * LANES) * factor)


cdef inline double join_scaled(
    double* out, const double* a, const double* b, Py_ssize_t width
) noexcept nogil:
    """out = a * b over its sum, which is returned."""
    cdef double mass = dot(a, b, width), inverse = 1 / mass
    cdef Py_ssize_t v
    for v in range(width // LANES):
        store(out + v * LANES, load(a + v * LANES) * load(b + v * LANES) * inverse)
    return mass


cdef inline double join_logs(double* out, const double* a, const double* b, Py_ssize_t width) noexcept nogil:
    """out = a + b less its peak, which is returned."""
    cdef Py_ssize_t v
    for v in range(width // LANES):
        store(out + v * LANES, load(a + v * LANES) + load(b + v * LANES))
    cdef double peak = row_peak(out, width)
    for v in range(width // LANES):
        store(out + v * LANES, load(out + v * LANES) - peak)
    return peak


cdef void best_steps(double* out, const double* row, const double* table, const Links* links) noexcept nogil:
    """out[j] = the largest row[i] + table[i][j]."""
    cdef vec even, odd
    cdef const double* column
    cdef Py_ssize_t v, i, width = links.width, last = links.n_labels - 1
    for v in range(width // LANES):
        column = table + v * LANES
        even = odd = load(column + last * width) + row[last]
        for i in range(links.n_labels // 2):
            even = larger(even, load(column + 2 * i * width) + row[2 * i])
            odd = larger(odd, load(column + (2 * i + 1) * width) + row[2 * i + 1])
        store(out + v * LANES, larger(even, odd))


cdef void log_steps(double* out, const double* row, const double* table, const Links* links) noexcept nogil:
    """out[j] = the log of the sum of exp(row[i] + table[i][j])."""
    cdef vec peak, mass
    cdef Py_ssize_t v, i
    best_steps(out, row, table, links)
    for v in range(links.width // LANES):
        peak, mass = load(out + v * LANES), splat(0)
        for i in range(links.n_labels):
            mass += vec_exp(load(table + i * links.width + v * LANES) + row[i] - peak)
        store(out + v * LANES, peak + vec_log(mass))


cdef double scaled_marginals(const Links* links, const Lattice* lattice, double* pairs) noexcept nogil:
    cdef Lattice at = lattice[0]
    cdef Py_ssize_t t, u, n = at.length, n_labels = links.n_labels, width = links.width
    cdef double log_total = (n - 1) * links.shift, product = 1
    for t in range(n):
        log_total += exponentiate(at.scores + t * width, width)
    for t in range(width):
        at.beliefs[t] = at.spare[t] = t < n_labels
    for t in range(n):  # the two directions take turns, so that one works while the other waits
        u = n - 1 - t
        if t:
            blend_rows(
                at.beliefs + t * width, links.forward, width,
                Blend(at.before + (t - 1) * width, 1, NULL, n_labels),
            )
            blend_rows(at.spare, links.backward, width, Blend(at.after + (u + 1) * width, 1, NULL, n_labels))
        product *= join_scaled(at.before + t * width, at.beliefs + t * width, at.scores + t * width, width)
        join_scaled(at.after + u * width, at.spare, at.scores + u * width, width)
        if not 1e-100 < product < 1e100:
            log_total, product = log_total + log(product), 1
    for t in range(n):
        u = t * width
        scale_row(at.after + u, 1 / join_scaled(at.beliefs + u, at.beliefs + u, at.after + u, width), width)
    if pairs:
        multiply(
            Product(pairs, width, at.before, 1, width, at.after + width, width, n_labels, width, n - 1, 1)
        )
    return log_total + log(product)


cdef double log_marginals(const Links* links, const Lattice* lattice, double* pairs) noexcept nogil:
    cdef Lattice at = lattice[0]
    cdef Py_ssize_t t, u, i, j, n = at.length, width = links.width
    cdef double log_total = 0, peak, mass
    cdef double* beliefs
    cdef vec steps
    memset(at.beliefs, 0, width * sizeof(double))
    memset(at.spare, 0, width * sizeof(double))
    for t in range(n):
        u = n - 1 - t
        if t:
            log_steps(at.beliefs + t * width, at.before + (t - 1) * width, links.forward, links)
            log_steps(at.spare, at.after + (u + 1) * width, links.backward, links)
        log_total += join_logs(at.before + t * width, at.beliefs + t * width, at.scores + t * width, width)
        join_logs(at.after + u * width, at.spare, at.scores + u * width, width)
    for t in range(n):
        beliefs = at.beliefs + t * width
        peak = join_logs(beliefs, beliefs, at.after + t * width, width)
        exponentiate(beliefs, width)
        mass = 0
        for j in range(links.n_labels):
            mass += beliefs[j]
        scale_row(beliefs, 1 / mass, width)
        for i in range(links.n_labels if pairs and t else 0):
            for j in range(width // LANES):
                u = i * width + j * LANES
                steps = load(links.forward + u) + at.before[(t - 1) * width + i]
                steps = vec_exp(steps + load(at.after + t * width + j * LANES) - peak)
                store(pairs + u, load(pairs + u) + steps * (1 / mass))
    mass = 0
    for j in range(links.n_labels):
        mass += exp(at.before[(n - 1) * width + j])
    return log_total + log(mass)


cdef inline double find_marginals(const Links* links, const Lattice* lattice, double* pairs) noexcept nogil:
    """Leave each label's probability in `beliefs` and return log Z.

    `pairs`, unless NULL, gains each transition's expected count; over links.forward if that is not in logs.
    """
    return log_marginals(links, lattice, pairs) if links.in_logs else scaled_marginals(links, lattice, pairs)


cdef void find_best_path(const Links* links, const Lattice* lattice, int32_t* path) noexcept nogil:
    """Viterbi's algorithm, on links in logs. The way back finds each best predecessor anew."""
    cdef Lattice at = lattice[0]
    cdef Py_ssize_t t, i, label, width = links.width
    cdef const double* onward = at.spare
    cdef double best, score
    memset(at.spare, 0, width * sizeof(double))
    for t in range(at.length):
        if t:
            best_steps(at.spare, at.scores + (t - 1) * width, links.forward, links)
        join_logs(at.scores + t * width, at.scores + t * width, at.spare, width)
    memset(at.spare, 0, width * sizeof(double))
    for t in range(at.length - 1, -1, -1):
        best, label = -INFINITY, 0
        for i in range(links.n_labels):
            score = at.scores[t * width + i] + onward[i]
            label, best = i if score > best else label, max(best, score)
        path[t], onward = label, links.backward + label * width
