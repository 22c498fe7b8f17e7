# From rows to linear predictors, means and probabilities.
#
# Needs glm/losses, matrix/panels, matrix/storage, simd/vectors.

cpdef enum:  # what a prediction may be besides the mean under a link
    TWO_CLASSES = 100  # both probabilities of one log-odds
    SOFTMAX_CLASSES
    ONE_VS_REST_CLASSES  # each class's own probability, scaled so that they sum to one
    LIKELIEST_CLASS      # the index of the first of the largest predictors
    LARGEST_SIZE         # the largest magnitude of a predictor


cpdef Py_ssize_t response_width(int response, Py_ssize_t n_outputs) noexcept nogil:
    """How many numbers a row's response has."""
    return 2 if response == TWO_CLASSES else 1 if response >= LIKELIEST_CLASS else n_outputs


cdef inline void write_response(int response, double* z, Py_ssize_t count, double* out) noexcept nogil:
    """The responses of `count` successive predictors."""
    cdef double[LANES] no, yes
    cdef Py_ssize_t i = 0, lane, left
    cdef vec small, likelier
    while i < count:
        left = min(<Py_ssize_t>LANES, count - i)
        if response == TWO_CLASSES:
            small = vec_exp(-magnitude(load(z + i)))
            likelier = reciprocal(small + 1.0)
            store(no, if_less(load(z + i), splat(0), likelier, small * likelier))
            store(yes, if_less(load(z + i), splat(0), small * likelier, likelier))
            for lane in range(left):
                out[2 * (i + lane)], out[2 * (i + lane) + 1] = no[lane], yes[lane]
        elif response == LARGEST_SIZE:
            store_first(out + i, magnitude(load(z + i)), left)
        else:
            store_first(out + i, mean_of(response, load(z + i)).value, left)
        i += LANES


cdef inline Py_ssize_t index_of_largest(const double* z, Py_ssize_t n) noexcept nogil:
    """Without a branch on the values, which would be mispredicted."""
    cdef vec values, places = load(&LANE_NUMBERS[0]), best = splat(-INFINITY), found = splat(0)
    cdef Py_ssize_t k
    for k in range(padded(n) // LANES):
        values = if_less(places, splat(n), load(z + k * LANES), best)
        found, best = if_less(best, values, places, found), larger(best, values)
        places += splat(LANES)
    return <Py_ssize_t>-largest_lane(if_less(best, splat(largest_lane(best)), splat(-n), -found))


cdef inline double largest_size(const double* z, Py_ssize_t n) noexcept nogil:
    """Of a vector that is padded with zeros."""
    cdef vec size = splat(0)
    cdef Py_ssize_t k
    for k in range(padded(n) // LANES):
        size = larger(size, magnitude(load(z + k * LANES)))
    return largest_lane(size)


cdef inline void write_rows(
    int response, double* z, Py_ssize_t count, Py_ssize_t width, double* out
) noexcept nogil:
    """The responses of a panel's rows, whose several predictors are padded."""
    cdef double[MOST_ROWS] tops, normalisers
    cdef Py_ssize_t i, stride = padded(width)
    if response == ONE_VS_REST_CLASSES:  # a softmax of log-probabilities, which cannot all underflow
        for i in range(count * stride // LANES):
            store(z + i * LANES, -logistic_terms(splat(1), load(z + i * LANES)).loss)
    if response == ONE_VS_REST_CLASSES or response == SOFTMAX_CLASSES:
        softmax(z, count, width, tops, normalisers)
        response = IDENTITY
    for i in range(count):
        if response == LIKELIEST_CLASS:
            out[i] = index_of_largest(z + i * stride, width)
        elif response == LARGEST_SIZE:
            out[i] = largest_size(z + i * stride, width)
        else:
            write_response(response, z + i * stride, width, out + i * width)


def predict(
    Matrix matrix,
    coef,
    const double[::1] intercept,
    offset,
    int response,
    double[:, ::1] out,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Write response(X coef + intercept + offset). Raise FloatingPointError if a predictor is not finite."""
    cdef Py_ssize_t width = intercept.shape[0]
    cdef Py_ssize_t count = (matrix.storage.n_dense + matrix.storage.n_sparse) * width
    cdef bint suits = width == 1 if response == TWO_CLASSES else width > (response == LIKELIEST_CLASS)
    if not suits or vector_of(coef).length != count:
        raise ValueError("The shapes of coef_ and intercept_ do not fit the columns of X.")
    cdef Reading reading = RAW if width == 1 else TILED
    cdef Panel panel = Panel.__new__(Panel, matrix, None, stop - start, 8 if width <= 8 else 48, reading)
    cdef Predictor predictor = Predictor.__new__(Predictor)
    cdef double poison = 0
    predictor.prepare(
        panel, &intercept[0], numbers_of(coef, count), width, numbers_of(offset, panel.X.n_rows * width)
    )
    with nogil:
        while panel.advance(start, stop):
            poison += predictor.compute(panel)
            if width == 1:
                write_response(response, predictor.z, panel.count, &out[panel.start, 0])
            else:
                write_rows(response, predictor.z, panel.count, width, &out[panel.start, 0])
    if poison != 0:
        raise FloatingPointError("a linear predictor is not finite")


def add_transposed_product(
    Matrix matrix, centre, const double[:, ::1] R, Py_ssize_t start, Py_ssize_t stop, double[::1] out
):
    """out += [1, X - centre]'R, over a range of rows."""
    cdef Py_ssize_t i, width = R.shape[1]
    cdef Reading reading = CENTRED if width == 1 else PACKED
    cdef Panel panel = Panel.__new__(Panel, matrix, centre, stop - start, 8 if width == 1 else 32, reading)
    cdef Scratch values = Scratch(panel.capacity * padded(width))
    with nogil:
        while panel.advance(start, stop):
            if width == 1:
                panel.add_transposed(&R[panel.start, 0], 1, &out[0])
                continue
            for i in range(panel.count):
                memcpy(values.data + i * padded(width), &R[panel.start + i, 0], width * sizeof(double))
            panel.add_transposed(values.data, width, &out[0])
