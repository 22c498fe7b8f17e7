# The loss, its gradient and its curvature, summed over rows in one pass.
#
# Needs glm/losses, linalg/tiles, matrix/panels, matrix/sparse, matrix/storage, simd/vectors.

cpdef enum:  # how much of the curvature to sum, with h the mean curvature of a row's outputs
    GRADIENT      # none
    DIAGONAL      # [1 X]'h, and the diagonal of [1 X]' diag(h) [1 X]
    DIAGONALS     # the same for each output
    GRAM          # one Gram matrix weighted by h
    CLASS_BLOCKS  # a Gram matrix for each output
    FULL_HESSIAN  # a Gram matrix for each pair of outputs, in the order of a lower triangle
    SINGLE = 8    # added to one of the last three: multiply dense columns in float32, at twice the speed

cdef double LEAST_BEND = 1e-4  # a Newton step's curvature, over the slope
cdef double NEARLY_SURE = 1e-6  # a class's probability, short of 1


cpdef Py_ssize_t gram_count(int order, Py_ssize_t n_outputs) noexcept nogil:
    """How many weights a row has in the second-order sums."""
    order %= SINGLE
    if order == FULL_HESSIAN:
        return n_outputs * (n_outputs + 1) // 2
    return n_outputs if order == CLASS_BLOCKS or order == DIAGONALS else 1


cpdef Py_ssize_t second_order_size(int order, Py_ssize_t size, Py_ssize_t n_outputs) noexcept nogil:
    """How many second-order sums there are, for `size` columns with the intercept."""
    if order == GRADIENT:
        return 0
    return size * (2 if order < GRAM else size) * gram_count(order, n_outputs)


cdef inline vec chosen_curvature(const Loss* loss, Terms terms, int kind) noexcept nogil:
    """The floors are those of `families/base.py`."""
    cdef double least_bend = 0 if loss.link == IDENTITY or loss.link == INVERSE else LEAST_BEND
    if kind == POSITIVE:
        return larger(larger(terms.observed, terms.expected * 0.01), magnitude(terms.slope) * least_bend)
    return terms.observed if kind == OBSERVED else terms.expected


cdef inline int canonical_link(Loss loss) noexcept nogil:
    """That of the Gaussian, Poisson and binomial families, and -1 for the others."""
    if loss.family == TWEEDIE:
        return IDENTITY if loss.shape == 0 else LOG if loss.shape == 1 else -1
    return LOGIT if loss.family == BINOMIAL else -1


cdef inline vec weighted(vec weight, vec term) noexcept nogil:
    """A row of weight zero counts for nothing, even outside the family's domain."""
    return if_less(splat(0), weight, weight * term, splat(0))


cdef struct Derivatives:  # of a panel's rows, `spaced`
    double* slopes  # they replace the predictors
    double* curvatures
    int order, kind


cdef struct Outcomes:  # of a panel's rows
    const double* y
    const double* weights
    Py_ssize_t count


cdef inline double write_terms(Loss own, Outcomes rows, Derivatives out) noexcept nogil:
    """For one output. Return the summed loss."""
    cdef Py_ssize_t i = 0, left
    cdef vec weight, loss = splat(0)
    cdef Terms terms
    while i < rows.count:
        left = min(<Py_ssize_t>LANES, rows.count - i)
        prefetch(rows.y + rows.count + i)  # the next panel's
        weight = load_first(rows.weights + i if rows.weights else &ONES[0], left)
        terms = loss_terms(&own, load_first(rows.y + i, left), load(out.slopes + i))
        loss += weighted(weight, terms.loss)
        store(out.slopes + i, weighted(weight, terms.slope))
        if out.order != GRADIENT:
            store(out.curvatures + i, weighted(weight, chosen_curvature(&own, terms, out.kind)))
        i += LANES
    return total(loss)


cdef own_void write_canonical_terms(int link, Outcomes rows, Derivatives out, double* loss) noexcept nogil:
    """The three usual losses each get a loop of their own, with no call in it."""
    if link == IDENTITY:
        loss[0] = write_terms(Loss(TWEEDIE, IDENTITY, 0), rows, out)
    elif link == LOG:
        loss[0] = write_terms(Loss(TWEEDIE, LOG, 1), rows, out)
    else:
        loss[0] = write_terms(Loss(BINOMIAL, LOGIT, 0), rows, out)


@cython.final
cdef class Batch:
    """Rows with their targets, weights and offsets, a loss, and the point at which X is centred."""

    cdef Matrix matrix
    cdef Loss loss
    cdef Py_ssize_t width
    cdef const double* y
    cdef const double* weights
    cdef const double* offset
    cdef object centre, arrays

    def __cinit__(self, Matrix matrix, y, weights, offset, centre, tuple loss, Py_ssize_t width):
        cdef Py_ssize_t i, n = matrix.storage.n_rows
        self.matrix, self.centre, self.loss, self.width = matrix, centre, loss_from(loss), width
        self.arrays = y, weights, offset
        self.y = numbers_of(y, n if self.loss.family == SOFTMAX else n * width)
        self.weights, self.offset = numbers_of(weights, n), numbers_of(offset, n * width)
        for i in range(n if self.loss.family == SOFTMAX else 0):
            if not 0 <= self.y[i] < width:
                raise ValueError("y has more classes than the model has outputs.")

    cdef inline double weight(self, Py_ssize_t row) noexcept nogil:
        return self.weights[row] if self.weights else 1

    cdef double single_terms(self, Panel panel, Derivatives out) noexcept nogil:
        cdef const double* weights = self.weights + panel.start if self.weights else NULL
        cdef Outcomes rows = Outcomes(self.y + panel.start, weights, panel.count)
        cdef double loss
        if self.loss.link != canonical_link(self.loss):
            return write_terms(self.loss, rows, out)
        write_canonical_terms(self.loss.link, rows, out, &loss)
        return loss

    cdef double squares_terms(self, Panel panel, Derivatives out) noexcept nogil:
        """Least squares on several targets."""
        cdef Py_ssize_t i, k, width = self.width
        cdef double weight, loss = 0
        cdef double* residual
        for i in range(panel.count):
            weight, residual = self.weight(panel.start + i), out.slopes + i * padded(width)
            add_scaled(residual, -1, self.y + (panel.start + i) * width, width)
            loss += 0.5 * weight * dot(residual, residual, width) if weight else 0
            for k in range(width):
                residual[k] *= weight
            out.curvatures[i] = weight
        return loss

    cdef double softmax_terms(self, Panel panel, Derivatives out) noexcept nogil:
        cdef double[MOST_ROWS] owns, tops, normalisers
        cdef Py_ssize_t i, k, label, width = self.width, stride = spaced(gram_count(out.order, width))
        cdef double weight, miss, shrink
        cdef double* p
        cdef vec loss = splat(0)
        for i in range(panel.count):
            owns[i] = out.slopes[i * padded(width) + <Py_ssize_t>self.y[panel.start + i]]
        softmax(out.slopes, panel.count, width, tops, normalisers)
        for i in range(panel.count):
            weight, p = self.weight(panel.start + i), out.slopes + i * padded(width)
            label = <Py_ssize_t>self.y[panel.start + i]
            miss = 1 - p[label]
            if miss < NEARLY_SURE:  # the difference would be all rounding once classes separate
                miss = sum_of(p, label) + sum_of(p + label + 1, width - label - 1)
                tops[i], owns[i], normalisers[i] = miss * (1 + miss / 2), 0, 1  # and so would the loss
            shrink = 1
            if out.order != GRADIENT and out.kind == POSITIVE and p[label] < LEAST_BEND:
                # The loss has gone straight. Take the curvature that a less wrong row would have.
                shrink, p[label] = (1 - LEAST_BEND) / miss, LEAST_BEND
                for k in range(width):
                    p[k] *= shrink if k != label else 1
            if out.order != GRADIENT:
                softmax_curvature(p, width, weight, out.order, out.curvatures + i * stride)
            if out.order == FULL_HESSIAN:
                out.curvatures[i * stride + label * (label + 3) // 2] = weight * p[label] * miss * shrink
            elif out.order == CLASS_BLOCKS or out.order == DIAGONALS:
                out.curvatures[i * stride + label] = weight * p[label] * miss * shrink
            for k in range(padded(width) // LANES):
                store(p + k * LANES, load(p + k * LANES) * (weight if shrink == 1 else weight / shrink))
            p[label] = -weight * miss
        for i in range(padded(panel.count) // LANES):
            k = min(<Py_ssize_t>LANES, panel.count - i * LANES)
            loss += weighted(
                load_first(self.weights + panel.start + i * LANES if self.weights else &ONES[0], k),
                load_first(&tops[i * LANES], k) - load_first(&owns[i * LANES], k)
                + vec_log(load_first(&normalisers[i * LANES], k)),
            )
        return total(loss)

    def write_predictors(self, coefficients, Py_ssize_t start, Py_ssize_t stop, out):
        """Write the linear predictors of a range of rows, for one output."""
        cdef Py_ssize_t size = 1 + self.matrix.storage.n_dense + self.matrix.storage.n_sparse
        cdef const double* theta = numbers_of(coefficients, size)
        cdef double* z = <double*>numbers_of(out, stop - start)
        cdef Panel panel = Panel.__new__(Panel, self.matrix, self.centre, stop - start, 8, CENTRED)
        cdef Predictor predictor = Predictor.__new__(Predictor)
        predictor.prepare(panel, theta, theta + 1, 1, self.offset)
        with nogil:
            while panel.advance(start, stop):
                predictor.compute(panel)
                memcpy(z + panel.start - start, predictor.z, panel.count * sizeof(double))

    def write_curvatures(self, coefficients, int kind, double[::1] out, Py_ssize_t start, Py_ssize_t stop):
        """Write each row's weight in the Hessian of one output."""
        cdef Py_ssize_t size = 1 + self.matrix.storage.n_dense + self.matrix.storage.n_sparse
        cdef const double* theta = numbers_of(coefficients, size)
        cdef Panel panel = Panel.__new__(Panel, self.matrix, self.centre, stop - start, 8, CENTRED)
        cdef Predictor predictor = Predictor.__new__(Predictor)
        predictor.prepare(panel, theta, theta + 1, 1, self.offset)
        cdef Scratch memory = Scratch(panel.capacity + LANES)
        cdef Py_ssize_t i
        with nogil:
            while panel.advance(start, stop):
                predictor.compute(panel)
                self.single_terms(panel, Derivatives(predictor.z, memory.data, GRAM, kind))
                for i in range(panel.count):
                    out[panel.start + i] = memory.data[i] if 0 < memory.data[i] < INFINITY else 0

    def add_sums(
        self, coefficients, int order, int kind, Py_ssize_t start, Py_ssize_t stop, out, tuple share=(0, 1),
        const double[:, ::1] given=None, extents=None,
    ):
        """Add the loss, the gradient and the curvature of that `order` and `kind`, one after the other.

        `given` replaces the family: the weighted losses, slopes and curvatures of the range, as three rows.
        The two rows of `extents` take in the lowest and highest value of each dense column on the way.
        Then the result is the largest `sparse_size` of the rows.
        """
        cdef double* low = <double*>numbers_of(extents, 2 * self.matrix.storage.n_dense)
        cdef bint measures = extents is not None
        cdef bint single = order >= SINGLE and LANES > 1
        order %= SINGLE
        cdef Py_ssize_t width = self.width, n_grams = gram_count(order, width)
        cdef Py_ssize_t size = 1 + self.matrix.storage.n_dense + self.matrix.storage.n_sparse
        cdef const double* theta = numbers_of(coefficients, size * width)
        cdef double* sums = <double*>numbers_of(out, 1 + size * width + second_order_size(order, size, width))
        cdef Py_ssize_t depth = panel_depth(size, width, order)
        cdef Py_ssize_t most = min(stop - start, max(depth, PANEL_SIZE // spaced(max(width, n_grams))))
        cdef Reading reading = CENTRED if width == 1 and order == GRADIENT else PACKED
        cdef Panel panel = Panel.__new__(Panel, self.matrix, self.centre, most, depth, reading)
        cdef Predictor predictor = Predictor.__new__(Predictor)
        predictor.prepare(panel, theta, theta + width, width, self.offset)
        predictor.skips_dense = order >= GRAM and all_equal(theta + width, panel.X.n_dense * width, 0)
        cdef Py_ssize_t n_curvatures = panel.capacity * spaced(n_grams) + LANES
        cdef bint has_cross = order >= GRAM and n_grams == 1
        cdef Py_ssize_t n_cross = panel.X.n_sparse * panel.stride * has_cross
        cdef Scratch memory = Scratch(n_curvatures + n_cross + panel.gram_room(n_grams) * (order >= GRAM))
        cdef double* cross = memory.data + n_curvatures
        cdef Derivatives rows = Derivatives(predictor.z, memory.data, order, kind)
        cdef double* second = sums + 1 + size * width
        cdef Share own = Share(share[0], share[1])
        cdef double loss, largest = 0
        cdef Lookahead ahead
        with nogil:
            while panel.advance(start, stop):
                if order >= GRAM:  # the next rows are asked for during the longest stage
                    ahead, panel.ahead = panel.ahead, Lookahead(NULL, NULL)
                loss = predictor.compute(panel) if given is None else 0
                if given is not None:
                    loss += copy_terms(&given[0, panel.start - start], stop - start, panel.count, rows)
                elif width == 1:
                    loss += self.single_terms(panel, rows)
                elif self.loss.family == SOFTMAX:
                    loss += self.softmax_terms(panel, rows)
                else:
                    loss += self.squares_terms(panel, rows)
                if measures and panel.X.n_dense:
                    panel.widen(low, low + panel.X.n_dense)
                if measures and panel.X.n_sparse:
                    largest = max(largest, sparse_size(panel.X[0], panel.start, panel.count))
                if own.index == 0:
                    sums[0] += loss
                    panel.add_transposed(rows.slopes, width, sums + 1)
                if order >= GRAM:
                    panel.ahead = ahead
                    panel.add_gram(rows.curvatures, n_grams, second, cross, cross + n_cross, own, single)
                elif order != GRADIENT:
                    panel.add_transposed(rows.curvatures, n_grams, second)
                    panel.add_transposed(rows.curvatures, n_grams, second + size * n_grams, True)
            if predictor.skips_dense and own.index == 0:  # a NaN in X must still reach the loss
                sums[0] += 0.0 * sum_of(sums + 1, (1 + panel.X.n_dense) * width)
            if has_cross and own.index == 0:
                panel.add_cross(cross, second)
        return largest


cdef inline double copy_terms(
    const double* losses, Py_ssize_t stride, Py_ssize_t count, Derivatives out
) noexcept nogil:
    """Take the slopes and the curvatures that follow the losses, `stride` apart. Return the summed loss."""
    cdef Py_ssize_t i, left
    for i in range(padded(count) // LANES):
        left = min(<Py_ssize_t>LANES, count - i * LANES)
        store(out.slopes + i * LANES, load_first(losses + stride + i * LANES, left))
        store(out.curvatures + i * LANES, load_first(losses + 2 * stride + i * LANES, left))
    return sum_of(losses, count)


cdef inline Py_ssize_t panel_depth(Py_ssize_t size, Py_ssize_t width, int order) noexcept nogil:
    """The fewest rows that repay loading and storing each register tile of the sums."""
    if order >= GRAM:
        return DEEPEST if size > 64 else 32 if width == 1 else 96
    return 8 if width == 1 else 32


cdef inline void softmax_curvature(
    const double* p, Py_ssize_t width, double weight, int order, double* out
) noexcept nogil:
    """The entries of weight * (diag(p) - p p') that the order asks for. It may write a vector past them."""
    cdef Py_ssize_t k, c
    if order == FULL_HESSIAN:
        for k in range(width):
            for c in range(padded(k) // LANES):
                store(out + c * LANES, load(p + c * LANES) * (-weight * p[k]))
            out[k] = weight * p[k] * (1 - p[k])
            out += k + 1
    elif order == CLASS_BLOCKS or order == DIAGONALS:
        for k in range(width):
            out[k] = weight * p[k] * (1 - p[k])
    else:
        out[0] = weight * max(1 - dot(p, p, width), 0.0) / (width - 1)


def row_means(int link, const double[::1] z, double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop):
    """Write the means, their derivatives, and their second derivatives over their first, as three rows."""
    cdef Mean mean
    cdef Py_ssize_t left
    with nogil:
        while start < stop:
            left = min(<Py_ssize_t>LANES, stop - start)
            mean = mean_of(link, load_first(&z[start], left))
            store_first(&out[0, start], mean.value, left)
            store_first(&out[1, start], mean.first, left)
            store_first(&out[2, start], mean.bend, left)
            start += LANES


def row_terms(
    tuple code, const double[::1] y, const double[::1] z, double[:, ::1] out,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Write the means, losses, slopes, and observed, expected and positive curvatures as six rows."""
    cdef Loss loss = loss_from(code)
    cdef Terms terms
    cdef Py_ssize_t left
    with nogil:
        while start < stop:
            left = min(<Py_ssize_t>LANES, stop - start)
            terms = loss_terms(&loss, load_first(&y[start], left), load_first(&z[start], left))
            store_first(&out[0, start], mean_of(loss.link, load_first(&z[start], left)).value, left)
            store_first(&out[1, start], terms.loss, left)
            store_first(&out[2, start], terms.slope, left)
            store_first(&out[3, start], terms.observed, left)
            store_first(&out[4, start], terms.expected, left)
            store_first(&out[5, start], chosen_curvature(&loss, terms, POSITIVE), left)
            start += LANES
