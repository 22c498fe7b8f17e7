# A linear-chain CRF on many sequences: from attributes to scores, and from marginals to the gradient.
#
# Needs crf/chains, matrix/scans, matrix/storage, simd/vectors.

from libc.math cimport isfinite


@cython.final
cdef class Tokens:
    """A CSR matrix with a row for each token. `values` is None if all are 1."""

    cdef const int32_t[::1] indices
    cdef const int64_t[::1] starts
    cdef const double[::1] values
    cdef Py_ssize_t step, n_columns

    def __cinit__(self, values, indices, starts, Py_ssize_t n_columns):
        check_compressed(indices if values is None else values, indices, starts, len(starts) - 1, n_columns)
        self.indices, self.starts, self.n_columns = indices, starts, n_columns
        if values is not None:
            self.values, self.step = values, 1

    @cython.boundscheck(False)  # it takes the addresses of arrays that may be empty
    cdef inline Blend row(self, Py_ssize_t t) noexcept nogil:
        cdef Py_ssize_t first = self.starts[t]
        cdef const double* factors = &self.values[0] + first if self.step else &ONES[0]
        return Blend(factors, self.step, &self.indices[0] + first, self.starts[t + 1] - first)


cdef struct Pairs:  # row r has a weight for labels[starts[r] : starts[r + 1]]
    const int64_t* starts  # a row for each previous label, then one for each attribute
    const int32_t* labels
    Py_ssize_t count, n_labels


cdef inline Span pairs_of(const Pairs* pairs, Py_ssize_t row) noexcept nogil:
    """Like `label_of`, held in range: to check a whole model would take longer than to tag a sentence."""
    return Span(max(pairs.starts[row], 0), min(pairs.starts[row + 1], pairs.count))


cdef inline Py_ssize_t label_of(const Pairs* pairs, Py_ssize_t k) noexcept nogil:
    return min(<size_t>pairs.labels[k], <size_t>(pairs.n_labels - 1))


cdef inline void spread_pairs(
    double* out, const Pairs* pairs, Py_ssize_t row, const double* w
) noexcept nogil:
    cdef Span span = pairs_of(pairs, row)
    cdef Py_ssize_t k
    for k in range(span.start, span.stop):
        out[label_of(pairs, k)] = w[k]


cdef inline void add_to_pairs(
    double* sums, const Pairs* pairs, Py_ssize_t row, double factor, const double* by_label
) noexcept nogil:
    cdef Span span = pairs_of(pairs, row)
    cdef Py_ssize_t k
    for k in range(span.start, span.stop):
        sums[k] += factor * by_label[label_of(pairs, k)]


@cython.final
cdef class Chain:
    """A CRF's weights, set against some sequences. Sequence s is the tokens from bounds[s] to bounds[s + 1].

    Column c of `common` is attribute common_attributes[c], whose weights are spread into a full row so that
    vectors can add them. `rare` holds the other attributes, under their own numbers.
    """

    cdef Pairs pairs
    cdef Links logs, links
    cdef const double[::1] weights
    cdef const int64_t[::1] bounds, common_attributes
    cdef Tokens rare, common
    cdef Scratch tables
    cdef double* common_weights
    cdef double* padding
    cdef Py_ssize_t n_common
    cdef object arrays

    def __cinit__(
        self, pairs, const double[::1] weights, const int64_t[::1] bounds, Tokens rare not None,
        Tokens common=None, const int64_t[::1] common_attributes=None,
    ):
        cdef const int64_t[::1] starts = pairs.starts
        cdef const int32_t[::1] labels = pairs.labels
        cdef Py_ssize_t c, row, n_labels = pairs.n_labels, width = padded(n_labels)
        if n_labels < 1 or starts.shape[0] != n_labels + rare.n_columns + 1 or len(labels) != len(weights):
            raise ValueError("The CRF's weights do not match its labels and attributes.")
        self.arrays, self.weights, self.bounds = (starts, labels), weights, bounds
        self.pairs = Pairs(&starts[0], &labels[0], labels.shape[0], n_labels)
        self.rare, self.common, self.common_attributes = rare, common, common_attributes
        self.n_common = 0 if common is None else common.n_columns
        self.tables = Scratch((4 * n_labels + 1 + self.n_common) * width)
        self.padding = self.tables.data + 4 * n_labels * width
        self.common_weights = self.padding + width
        for c in range(n_labels, width):
            self.padding[c] = -INFINITY
        for c in range(self.n_common):
            row = n_labels + common_attributes[c]
            spread_pairs(self.common_weights + c * width, &self.pairs, row, &weights[0])
        self.link(n_labels, width)

    cdef void link(self, Py_ssize_t n_labels, Py_ssize_t width) noexcept:
        cdef Py_ssize_t i, j, size = n_labels * width
        cdef double* table = self.tables.data
        cdef double least = INFINITY, most = -INFINITY
        cdef vec real
        self.logs = self.links = Links(n_labels, width, True, 0, table, table + size)
        for i in range(n_labels):
            spread_pairs(table + i * width, &self.pairs, i, &self.weights[0])
            for j in range(n_labels):
                self.logs.backward[j * width + i] = table[i * width + j]
                least, most = min(least, table[i * width + j]), max(most, table[i * width + j])
        if most - least <= WIDEST_SCALED_SPAN:
            self.links = Links(n_labels, width, False, most, table + 2 * size, table + 3 * size)
            for i in range(2 * size // LANES):
                real = load(self.padding + i * LANES % width) + 1.0
                real = if_less(splat(0), real, vec_exp(load(table + i * LANES) - most), splat(0))
                store(self.links.forward + i * LANES, real)

    cdef Scratch make_room(self, Lattice* lattice, Py_ssize_t start, Py_ssize_t stop, int n_tables):
        """Point `lattice` at room for the longest of these sequences: 1 table for paths, 4 for marginals."""
        cdef Py_ssize_t s, size = 0, width = self.links.width
        for s in range(start, stop):
            size = max(size, (self.bounds[s + 1] - self.bounds[s]) * width)
        cdef Scratch room = Scratch(n_tables * size + 2 * width)
        lattice.spare, lattice.scores = room.data, room.data + width
        if n_tables == 4:
            lattice.before, lattice.after = lattice.scores + size, lattice.scores + 2 * size
            lattice.beliefs = lattice.scores + 3 * size
        return room

    cdef bint score(self, Lattice* lattice, Py_ssize_t s) noexcept nogil:
        """Fill in the scores of sequence s. False if one is not finite."""
        cdef Pairs pairs = self.pairs
        cdef Py_ssize_t t, a, k, v, first = self.bounds[s], width = self.links.width
        cdef const double* weights = &self.weights[0]
        cdef double* row
        cdef Blend blend
        cdef Span span
        lattice.length = self.bounds[s + 1] - first
        if self.n_common:
            for t in range(lattice.length):
                blend_rows(lattice.scores + t * width, self.common_weights, width, self.common.row(first + t))
        else:
            memset(lattice.scores, 0, lattice.length * width * sizeof(double))
        for t in range(lattice.length):
            row, blend = lattice.scores + t * width, self.rare.row(first + t)
            for a in range(blend.count):
                span = pairs_of(&pairs, pairs.n_labels + blend.rows[a])
                for k in range(span.start, span.stop):
                    row[label_of(&pairs, k)] += blend.factors[a * blend.step] * weights[k]
        cdef bint is_finite = are_finite(lattice.scores, lattice.length * width)
        v = width - LANES
        for t in range(lattice.length):
            row = lattice.scores + t * width + v
            store(row, load(row) + load(self.padding + v))
        return is_finite

    def best_paths(self, int32_t[::1] paths, Py_ssize_t start, Py_ssize_t stop):
        """Write the labels of each sequence's most probable path."""
        cdef Lattice lattice
        cdef Py_ssize_t s
        _room = self.make_room(&lattice, start, stop, 1)
        with nogil:
            for s in range(start, stop):
                if not self.score(&lattice, s):
                    raise ValueError(f"The scores of sequence {s} overflow.")
                find_best_path(&self.logs, &lattice, &paths[0] + self.bounds[s])

    def marginals(self, double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop):
        """Write each label's probability at each token."""
        cdef Lattice lattice
        cdef Py_ssize_t s, t, n_bytes = self.links.n_labels * sizeof(double)
        _room = self.make_room(&lattice, start, stop, 4)
        with nogil:
            for s in range(start, stop):
                if not self.score(&lattice, s):
                    raise ValueError(f"The scores of sequence {s} overflow.")
                if lattice.length:
                    find_marginals(&self.links, &lattice, NULL)
                for t in range(lattice.length):
                    memcpy(&out[self.bounds[s] + t, 0], lattice.beliefs + t * self.links.width, n_bytes)

    cdef void add_back(
        self, Py_ssize_t t, const double* by_label, bint squared, double* common_sums, double* sums
    ) noexcept nogil:
        """Add a number for each label to the sums of token t's attributes, times their values or squares."""
        cdef Pairs pairs = self.pairs
        cdef Blend blend = self.rare.row(t)
        cdef Py_ssize_t a
        cdef double factor
        share_row(by_label, common_sums, self.links.width, self.common.row(t), squared)
        for a in range(blend.count):
            factor = blend.factors[a * blend.step]
            factor *= factor if squared else 1
            add_to_pairs(sums, &pairs, pairs.n_labels + blend.rows[a], factor, by_label)

    def add_sums(
        self, const int32_t[::1] labels, bint variances, Py_ssize_t start, Py_ssize_t stop, double[::1] sums
    ):
        """Add minus the log-likelihood to sums[0], and its gradient to the next sums.

        With `variances`, a third part gains the Hessian's diagonal as it would be if tokens were independent.
        """
        cdef Lattice lattice
        cdef Py_ssize_t s, t, j, part, first, n_labels = self.links.n_labels, width = self.links.width
        cdef Py_ssize_t count = self.pairs.count, size = (n_labels + self.n_common) * width
        cdef Scratch full = Scratch(n_labels * width + (1 + variances) * size)
        cdef double* expected = full.data  # transitions
        cdef double* slopes = expected + n_labels * width  # a row for each label, then each common attribute
        cdef double* common_slopes = slopes + n_labels * width
        cdef double* row
        cdef const int32_t* gold
        cdef double loss = 0, gold_score
        _room = self.make_room(&lattice, start, stop, 4)
        with nogil:
            for s in range(start, stop):
                if not self.score(&lattice, s):
                    loss = INFINITY
                    break
                if not lattice.length:
                    continue
                first, gold_score = self.bounds[s], 0
                gold = &labels[first]
                for t in range(lattice.length):
                    gold_score += lattice.scores[t * width + gold[t]]
                    if t:
                        gold_score += self.logs.forward[gold[t - 1] * width + gold[t]]
                        slopes[gold[t - 1] * width + gold[t]] -= 1
                loss += find_marginals(&self.links, &lattice, expected) - gold_score
                for t in range(lattice.length if variances else 0):
                    row = lattice.beliefs + t * width
                    for j in range(width):
                        lattice.spare[j] = row[j] * (1 - row[j])
                    self.add_back(first + t, lattice.spare, True, common_slopes + size, &sums[0] + 1 + count)
                    if t:
                        for j in range(n_labels):
                            slopes[size + gold[t - 1] * width + j] += lattice.spare[j]
                for t in range(lattice.length):
                    lattice.beliefs[t * width + gold[t]] -= 1
                for t in range(lattice.length):
                    self.add_back(first + t, lattice.beliefs + t * width, False, common_slopes, &sums[0] + 1)
            for j in range(n_labels * width):
                slopes[j] += expected[j] * (1 if self.links.in_logs else self.links.forward[j])
            for part in range(1 + variances):
                for j in range(n_labels + self.n_common):
                    add_to_pairs(
                        &sums[0] + 1 + part * count, &self.pairs,
                        j if j < n_labels else n_labels + self.common_attributes[j - n_labels],
                        1, slopes + part * size + j * width,
                    )
            sums[0] += loss
