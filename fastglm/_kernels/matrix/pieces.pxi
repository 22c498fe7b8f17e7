# Functions of one column: its distinct values, and piecewise polynomials. See `design/formula/pieces.py`.
# Needs: simd/vectors.pxi
#
# Needs simd/vectors.

from libc.stdint cimport int16_t, uint64_t


def code_values(const double[::1] x, double[::1] values, int16_t[::1] codes):
    """Write the distinct values and each row's index into them. Return their count, or -1 if it overflows."""
    cdef Py_ssize_t i, slot, count = 0, most = min(values.shape[0], 32767), shift = 60
    while 1 << (64 - shift) < 16 * most:  # a table this empty keeps the branch below predictable
        shift -= 1
    cdef Py_ssize_t mask = (1 << (64 - shift)) - 1
    cdef Scratch memory = Scratch(mask // 4 + 1)
    cdef int16_t* table = <int16_t*>memory.data  # one more than the index of a value; 0 where free
    cdef uint64_t bits
    cdef double value
    with nogil:
        for i in range(min(x.shape[0], codes.shape[0])):
            value = x[i] + 0.0  # -0 is 0
            memcpy(&bits, &value, sizeof(double))
            slot = ((bits ^ bits >> 32) * 0x9e3779b97f4a7c15ull) >> shift
            while table[slot] and values[table[slot] - 1] != value:
                slot = (slot + 1) & mask
            if not table[slot]:
                if count == most:
                    count = -1
                    break
                values[count] = value
                count += 1
                table[slot] = count
            codes[i] = table[slot] - 1
    return count


cdef inline Py_ssize_t count_up_to(const double* breaks, Py_ssize_t n, double x) noexcept nogil:
    """How many of n ascending breaks are at most x, by a bisection that has no branch to mispredict."""
    cdef Py_ssize_t half, count = 0
    while n > 1:
        half = n // 2
        count += half * (breaks[count + half - 1] <= x)
        n -= half
    return count + <int>(n > 0 and breaks[count] <= x)


def write_pieces(
    const double[::1] breaks,
    const double[::1] origins,
    double scale,
    const int32_t[::1] firsts,
    const double[:, :, ::1] powers,
    const double[::1] x,
    int32_t[::1] first_of_row,
    double[:, ::1] values,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Write each row's first non-zero function, and its value and its neighbours', by Horner's rule."""
    cdef Py_ssize_t i, r, d, band, lane, left, n_breaks = breaks.shape[0], width = powers.shape[2]
    cdef double[LANES] lanes
    cdef double inverse = 1 / scale
    cdef const double* first_break = &breaks[0] if n_breaks else NULL  # a polynomial has none
    cdef vec u, value
    if not n_breaks + 1 == origins.shape[0] == firsts.shape[0] == powers.shape[0]:
        raise ValueError("expected a polynomial for each band")
    with nogil:
        for i in range(start, stop):
            band = count_up_to(first_break, n_breaks, x[i])
            u, r = splat((x[i] - origins[band]) * inverse), 0
            first_of_row[i] = firsts[band]
            while r < width:
                value, left = splat(0), min(<Py_ssize_t>LANES, width - r)
                for d in reversed(range(powers.shape[1])):
                    value = value * u + load_first(&powers[band, d, r], left)
                store(lanes, value)
                for lane in range(left):
                    values[r + lane, i] = lanes[lane]
                r += LANES
