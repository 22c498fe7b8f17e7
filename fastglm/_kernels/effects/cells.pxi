# Cells: the distinct combinations of levels, in groups that share a level of the largest factor.
#
# Group g has the cells from starts[g] to starts[g + 1]. The last group has no level of the largest factor.
# A cell's `codes` are its levels of the other factors, or -1. Vectors have one number for each level, or a
# row of whole SIMD vectors.
#
# Needs matrix/storage, simd/vectors.

from libc.stdint cimport INT32_MAX

cdef enum:
    GROUPS_AHEAD = 8   # between asking for a group's cells and reading them
    LEVELS_AHEAD = 24  # rows, for their levels


def group_cells(
    const int32_t[:, ::1] levels, Py_ssize_t n_others, Py_ssize_t[::1] starts, int32_t[:, ::1] codes,
    int32_t[::1] cells,
):
    """From the levels of each row, write the `starts`, which come zeroed, the `codes`, and each row's cell.

    With three factors or more, a combination may get several cells.
    """
    cdef Py_ssize_t i, k, f, g, cell, n_cells = 0, first = 0, last
    cdef Py_ssize_t n_rows = levels.shape[0], width = codes.shape[1], no_level = starts.shape[0] - 2
    cdef int32_t[::1] order = np.empty(n_rows, np.int32), latest = np.full(n_others + 1, -1, np.int32)
    cdef bint is_new
    if n_rows > INT32_MAX:
        raise ValueError("Over 2**31 rows with several factors of many levels must come in batches.")
    with nogil:
        for i in range(n_rows):  # a counting sort
            starts[1 + (levels[i, 0] if levels[i, 0] >= 0 else no_level)] += 1
        for g in range(no_level + 1):
            first, starts[g + 1] = first + starts[g + 1], first
        for i in range(n_rows):
            g = 1 + (levels[i, 0] if levels[i, 0] >= 0 else no_level)
            order[starts[g]] = i
            starts[g] += 1
        last = 0
        for g in range(no_level + 1):
            first, last = last, starts[g + 1]
            for k in range(first, last):
                prefetch(&levels[order[min(k + LEVELS_AHEAD, n_rows - 1)], 1])
                prefetch(&cells[order[min(k + LEVELS_AHEAD, n_rows - 1)]])
                i = order[k]
                cell = latest[1 + levels[i, 1]]
                is_new = cell < starts[g]
                codes[n_cells, 0] = levels[i, 1]  # kept only if it is new
                for f in range(1, width):
                    is_new = is_new or codes[cell, f] != levels[i, 1 + f]
                    codes[n_cells, f] = levels[i, 1 + f]
                cells[i] = latest[1 + levels[i, 1]] = n_cells if is_new else cell
                n_cells += is_new
            starts[g + 1] = n_cells


cdef inline int32_t root_of(int32_t* parents, int32_t v) noexcept nogil:
    """It halves the path."""
    while parents[v] != v:
        parents[v] = parents[parents[v]]
        v = parents[v]
    return v


def label_islands(const int32_t[:] firsts, const int32_t[:] seconds, int32_t size):
    """For each vertex of the graph with these edges, the lowest that it is linked to (Tarjan 1975)."""
    labels = np.arange(size, dtype=np.int32)
    cdef int32_t[::1] parents = labels
    cdef int32_t a, b
    cdef Py_ssize_t k
    with nogil:
        for k in range(firsts.shape[0]):
            a, b = root_of(&parents[0], firsts[k]), root_of(&parents[0], seconds[k])
            if a != b:
                parents[max(a, b)] = min(a, b)
        for a in range(size):
            parents[a] = parents[parents[a]]
    return labels


def add_cell_weights(const int32_t[::1] cells, weights, double[::1] out):
    cdef const double* w = numbers_of(weights, cells.shape[0])
    cdef Py_ssize_t i
    with nogil:
        for i in range(cells.shape[0]):
            out[cells[i]] += w[i] if w else 1


cdef inline vec load_side(const double* p, bint is_wide) noexcept nogil:
    return load(p) if is_wide else splat(p[0])


cdef inline void store_side(double* p, vec value, bint is_wide) noexcept nogil:
    if is_wide:
        store(p, value)
    else:
        p[0] = first_lane(value)


cdef struct Groups:
    const Py_ssize_t* starts
    const int32_t* codes
    const double* weights
    const Py_ssize_t* visits  # the groups to visit
    const double* inverses  # of the curvature of each group but the last
    Py_ssize_t count, n_codes, n_visits


cdef struct Sides:  # each may be NULL
    const double* right  # of the largest factor's equations
    const double* others  # the effects of the other factors
    double* own  # gets the effects of the largest factor that solve its equations
    double* pull  # gains the product of the other factors' rows of the Hessian with all the effects
    Py_ssize_t width


cdef inline vec cell_effect(
    Groups groups, Sides sides, Py_ssize_t cell, Py_ssize_t k, bint is_wide
) noexcept nogil:
    cdef vec effect = splat(0)
    cdef Py_ssize_t f, code
    for f in range(groups.n_codes if sides.others else 0):
        code = groups.codes[cell * groups.n_codes + f]
        if code >= 0:
            effect += load_side(sides.others + code * sides.width + k, is_wide)
    return effect


cdef inline void fetch_cells(Groups groups, Py_ssize_t g) noexcept nogil:
    cdef Py_ssize_t end
    for end in range(2):
        prefetch(groups.weights + groups.starts[g + end])
        prefetch(groups.codes + groups.starts[g + end] * groups.n_codes)


cdef inline void sweep_groups(Groups groups, Sides sides, Py_ssize_t k, bint is_wide) noexcept nogil:
    """For the right sides in one vector from k on."""
    cdef Py_ssize_t visit, g, cell, f, code
    cdef vec own, pull
    cdef double* place
    for visit in range(groups.n_visits):
        fetch_cells(groups, groups.visits[min(visit + GROUPS_AHEAD, groups.n_visits - 1)])
        g, own = groups.visits[visit], splat(0)
        if sides.right and g < groups.count:
            own = load_side(sides.right + g * sides.width + k, is_wide)
        if sides.others:
            for cell in range(groups.starts[g], groups.starts[g + 1]):
                own -= cell_effect(groups, sides, cell, k, is_wide) * groups.weights[cell]
        own *= groups.inverses[g] if g < groups.count else 0.0
        if sides.own and g < groups.count:
            store_side(sides.own + g * sides.width + k, own, is_wide)
        if not sides.pull:
            continue
        for cell in range(groups.starts[g], groups.starts[g + 1]):
            pull = (own + cell_effect(groups, sides, cell, k, is_wide)) * groups.weights[cell]
            for f in range(groups.n_codes):
                code = groups.codes[cell * groups.n_codes + f]
                if code >= 0:
                    place = sides.pull + code * sides.width + k
                    store_side(place, load_side(place, is_wide) + pull, is_wide)


cdef inline void sweep_sides(Groups groups, Sides sides) noexcept nogil:
    cdef Py_ssize_t v
    if sides.width == 1:
        sweep_groups(groups, sides, 0, False)
    else:
        for v in range(sides.width // LANES):
            sweep_groups(groups, sides, v * LANES, True)


cdef Groups groups_of(tuple cells, const Py_ssize_t[::1] visits, const double[::1] inverses) except *:
    cdef const Py_ssize_t[::1] starts = cells[0]
    cdef const int32_t[:, ::1] codes = cells[1]
    cdef Py_ssize_t count = starts.shape[0] - 2
    if inverses.shape[0] != count:
        raise ValueError("expected a number for each group")
    return Groups(
        &starts[0], &codes[0, 0], numbers_of(cells[2], starts[count + 1]), &visits[0], &inverses[0],
        count, codes.shape[1], visits.shape[0],
    )


def eliminate_groups(
    tuple cells, visits, inverses, Py_ssize_t n_others, Py_ssize_t width, right, others, own,
    Py_ssize_t start, Py_ssize_t stop, pull=None,
):
    """Solve for the largest factor's effects given the others', and find their pull. See `Sides`."""
    cdef Groups groups = groups_of(cells, visits[start:stop], inverses)
    cdef Sides sides = Sides(
        numbers_of(right, groups.count * width), numbers_of(others, n_others * width),
        <double*>numbers_of(own, groups.count * width), <double*>numbers_of(pull, n_others * width), width,
    )
    with nogil:  # two factors are usual, and each of their two hot loops gets a copy with these as constants
        if groups.n_codes == 1 and not (sides.right or sides.own):
            groups.n_codes, sides.right, sides.own = 1, NULL, NULL
            sweep_sides(groups, sides)
        elif groups.n_codes == 1 and not (sides.others or sides.own):
            groups.n_codes, sides.others, sides.own = 1, NULL, NULL
            sweep_sides(groups, sides)
        else:
            sweep_sides(groups, sides)
