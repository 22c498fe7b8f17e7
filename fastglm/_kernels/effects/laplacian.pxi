# Approximate Cholesky factors of graph Laplacians (Kyng and Sachdeva 2016; Gao, Kyng and Spielman 2023).
#
# Once the largest factor is eliminated, each other factor's block is a Laplacian plus a diagonal, which acts
# as an edge to the ground. Eliminating a vertex joins its neighbours in a clique. A random tree with the
# same expected weights stands in for that clique, so edges never multiply, and chains are solved exactly.
#
# Needs effects/cells, matrix/storage, simd/vectors.

from libc.stdint cimport uint64_t
from libc.stdlib cimport realloc


cdef struct Edge:
    double weight
    int32_t end, next  # `next` is the following edge of the same vertex, or -1


cdef struct Edges:  # a list that grows
    Edge* data
    Py_ssize_t length, room


cdef int reserve(Edges* edges, Py_ssize_t more) except -1 nogil:
    if edges.length + more <= edges.room:
        return 0
    cdef Py_ssize_t room = 2 * (edges.length + more)
    cdef Edge* data = <Edge*>realloc(edges.data, room * sizeof(Edge)) if room <= INT32_MAX else NULL
    if data == NULL:
        with gil:
            raise MemoryError(f"no memory for {room} edges")
    edges.data, edges.room = data, room
    return 0


cdef void sort_by_weight(Edge* edges, Py_ssize_t count) noexcept nogil:
    """Shell's sort, which for the usual few edges is an insertion sort."""
    cdef Py_ssize_t i, j, gap = 1
    cdef Edge edge
    while 9 * gap < count:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, count):
            edge, j = edges[i], i
            while j >= gap and edges[j - gap].weight > edge.weight:
                edges[j] = edges[j - gap]
                j -= gap
            edges[j] = edge
        gap //= 3


@cython.final
cdef class LaplacianFactor:
    """L D L' for the levels of all the factors but the largest, without the terms between two factors.

    A vertex is a level's place in `order`. The last vertex of an island that has no edge to the ground gets
    a pivot of exactly 0, which is not counted in `rank`, and `solve` gives it 0.
    """

    cdef Edges pool, star, lower  # the graph; the edges of the vertex that is being eliminated; L
    cdef int32_t[::1] heads, slots
    cdef const int32_t[::1] order
    cdef double[::1] ground, tails, inverse_pivots
    cdef Py_ssize_t[::1] starts
    cdef int32_t free_edge
    cdef uint64_t state
    cdef readonly Py_ssize_t rank

    def __init__(self, tuple cells, visits, inverses, const double[::1] own_ridge, ridge, order):
        cdef Groups groups = groups_of(cells, visits, inverses)
        cdef Py_ssize_t visit, g, f, cell, v, size = len(order)
        cdef int32_t[::1] vertices = np.empty(size, np.int32)
        cdef double grounded
        cdef int32_t code
        self.order, self.ground, self.free_edge, self.state = order, ridge[order], -1, 1
        self.heads, self.slots = np.full((2, size), -1, np.int32)
        self.tails, self.inverse_pivots = np.zeros((2, size + 1))
        self.starts = np.zeros(size + 1, np.intp)
        with nogil:
            reserve(&self.star, size + 1)
            for v in range(size):
                vertices[self.order[v]] = v
            for visit in range(groups.n_visits):
                g = groups.visits[visit]
                for f in range(groups.n_codes):
                    grounded = own_ridge[g] if g < groups.count else INFINITY
                    for cell in range(groups.starts[g], groups.starts[g + 1]):
                        code = groups.codes[cell * groups.n_codes + f]
                        if code >= 0:
                            self.add_to_star(vertices[code], groups.weights[cell])
                        else:
                            grounded += groups.weights[cell]
                    self.eliminate_star(grounded)
            for v in range(size):
                self.eliminate_vertex(v)

    def __dealloc__(self):
        free(self.pool.data)
        free(self.star.data)
        free(self.lower.data)

    cdef inline void add_to_star(self, int32_t end, double weight) noexcept nogil:
        if self.slots[end] >= 0:
            self.star.data[self.slots[end]].weight += weight
        elif weight > 0:
            self.slots[end], self.star.data[self.star.length] = self.star.length, Edge(weight, end, -1)
            self.star.length += 1

    cdef inline void join(self, int32_t a, int32_t b, double weight) noexcept nogil:
        """An edge is kept by the end that is eliminated first."""
        cdef int32_t edge = self.free_edge
        if edge >= 0:
            self.free_edge = self.pool.data[edge].next
        else:
            edge = self.pool.length
            self.pool.length += 1
        self.pool.data[edge] = Edge(weight, max(a, b), self.heads[min(a, b)])
        self.heads[min(a, b)] = edge

    cdef double eliminate_star(self, double grounded) except -1 nogil:
        """Join each neighbour to a heavier one, drawn by weight. Empty the star, and return its pivot."""
        cdef Edge* star = self.star.data
        cdef double* tails = &self.tails[0]
        cdef Py_ssize_t i, j, half, left, count = self.star.length
        cdef double drawn, pivot
        reserve(&self.pool, count)
        sort_by_weight(star, count)
        tails[count] = 0
        for i in range(count - 1, -1, -1):
            tails[i] = tails[i + 1] + star[i].weight
        pivot = tails[0] + grounded
        for i in range(count):
            self.slots[star[i].end] = -1
            self.ground[star[i].end] += star[i].weight * (grounded / pivot if grounded < INFINITY else 1)
        for i in range(count - 1 if grounded < INFINITY else 0):
            self.state = self.state * 6364136223846793005ULL + 1442695040888963407ULL  # Knuth's MMIX
            drawn, j, left = (self.state >> 11) / 9007199254740992.0 * tails[i + 1], i + 1, count - i - 1
            while left > 1:  # the last j whose tail exceeds it
                half = left // 2
                j += half if tails[j + half] > drawn else 0
                left -= half
            self.join(star[i].end, star[j].end, star[i].weight * (tails[i + 1] / pivot))
        self.star.length = 0
        return pivot

    cdef int eliminate_vertex(self, Py_ssize_t v) except -1 nogil:
        cdef int32_t following, edge = self.heads[v]
        cdef Py_ssize_t i, count
        cdef double pivot
        while edge >= 0:
            self.add_to_star(self.pool.data[edge].end, self.pool.data[edge].weight)
            following, self.pool.data[edge].next = self.pool.data[edge].next, self.free_edge
            self.free_edge, edge = edge, following
        count = self.star.length
        pivot = self.eliminate_star(self.ground[v])
        reserve(&self.lower, count)
        for i in range(count):
            self.lower.data[self.lower.length + i] = Edge(
                self.star.data[i].weight / pivot, self.order[self.star.data[i].end], -1
            )
        self.starts[v + 1] = self.lower.length = self.lower.length + count
        if pivot > 1e-300:
            self.inverse_pivots[v] = 1 / pivot
            self.rank += 1
        return 0

    cdef inline void substitute(self, double* x, Py_ssize_t width, bint is_wide) noexcept nogil:
        cdef const Edge* lower = self.lower.data
        cdef const Py_ssize_t* starts = &self.starts[0]
        cdef Py_ssize_t v, k, size = self.order.shape[0]
        cdef double* place
        cdef vec value
        for v in range(size):
            value = load_side(x + self.order[v] * width, is_wide)
            for k in range(starts[v], starts[v + 1]):
                place = x + lower[k].end * width
                store_side(place, load_side(place, is_wide) + value * lower[k].weight, is_wide)
        for v in range(size - 1, -1, -1):
            value = load_side(x + self.order[v] * width, is_wide) * self.inverse_pivots[v]
            for k in range(starts[v], starts[v + 1]):
                value += load_side(x + lower[k].end * width, is_wide) * lower[k].weight
            store_side(x + self.order[v] * width, value, is_wide)

    def solve(self, right):
        """(L D L')^-1 right, which has one column or whole vectors of them."""
        solution = right.copy()
        cdef Py_ssize_t v, width = right.shape[1]
        cdef double* x = <double*>numbers_of(solution, self.order.shape[0] * width)
        with nogil:
            if width == 1:
                self.substitute(x, 1, False)
            for v in range(width // LANES if width > 1 else 0):
                self.substitute(x + v * LANES, width, True)
        return solution
