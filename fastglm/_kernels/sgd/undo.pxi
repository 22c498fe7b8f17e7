# What makes a chunk safe to learn in place: a copy of the records that it touches.
#
# Needs matrix/storage, sgd/rows, sgd/stage, sgd/state, sgd/tail, simd/vectors.

from libc.stdlib cimport realloc

cdef enum:
    SAVE_ALL = 16         # entries for each column, past which it is quicker to save every record
    SCANNED = 256         # entries that are looked up together
    FEWEST_MARKED = 4096  # entries that repay marking the saved columns


cdef inline Py_ssize_t find_unmarked(
    const uint64_t* marks, const integer* indices, size_t first, Py_ssize_t count, size_t* out
) noexcept nogil:
    """List the columns, and return how many. With no branch and no new mark among them, the loads overlap."""
    cdef size_t e, j, n = 0
    for e in range(<size_t>count):
        out[n] = j = first + indices[e]
        n += ~marks[j >> 6] >> (j & 63) & 1 if marks else 1
    return n


@cython.final
cdef class Journal:
    """The arrays of a state as they were, to put back if a call fails.

    `save` copies the records that some rows will touch. It may run while earlier rows are being learned,
    since only the first copy of a record counts.
    """

    cdef Model model
    cdef object state, head, records
    cdef Scratch marks   # a bit for each column that has been saved, or None
    cdef char* small     # the totals, and then the head
    cdef double* saved   # for each record its column, and then its numbers
    cdef Py_ssize_t count, capacity
    cdef Py_ssize_t n_totals, n_head  # bytes
    cdef Py_ssize_t n_first  # so many of the first columns have been saved
    cdef bint saves_all

    def __dealloc__(self):
        free(self.small)
        free(self.saved)

    cdef bint reserve(self, Py_ssize_t more) noexcept nogil:
        if self.count + more < self.capacity:
            return True
        cdef Py_ssize_t capacity = max(self.count + more + 1, 2 * self.capacity)
        cdef void* memory = realloc(self.saved, capacity * (1 + self.model.record_size) * sizeof(double))
        if memory:
            self.saved, self.capacity = <double*>memory, capacity
        return memory != NULL

    cdef inline void list_column(self, Py_ssize_t j) noexcept nogil:
        (<int64_t*>self.saved)[self.count * (1 + self.model.record_size)] = j
        self.count += 1

    cdef void copy_records(self, Py_ssize_t first, bint back) noexcept nogil:
        """Copy the records listed from `first` on, the last first."""
        cdef Model model = self.model
        cdef Py_ssize_t n, field, size = 1 + model.record_size
        cdef double* saved
        cdef double* record
        for n in range(self.count - 1, first - 1, -1):
            saved = self.saved + n * size
            record = record_of(&model, (<int64_t*>saved)[0])
            for field in range(model.record_size):
                if back:
                    record[field * model.field_stride] = saved[1 + field]
                else:
                    saved[1 + field] = record[field * model.field_stride]

    cdef bint save_rows(self, const Storage* X) noexcept nogil:
        cdef Py_ssize_t j, count, first = self.count, start = 0, stop = 0
        cdef Py_ssize_t n_first = self.model.n_columns if self.saves_all else max(X.n_dense, self.n_first)
        cdef uint64_t* marks = <uint64_t*>self.marks.data if self.marks is not None else NULL
        cdef size_t[SCANNED] unsaved
        cdef Strip indices = X.indices
        if not self.reserve(n_first - self.n_first):
            return False
        for j in range(self.n_first, n_first):
            self.list_column(j)
        self.n_first = n_first
        if n_first < self.model.n_columns and X.n_sparse:
            start, stop = index_at(&X.starts, 0), index_at(&X.starts, X.n_rows)
        while start < stop and self.reserve(SCANNED):
            count = min(stop - start, <Py_ssize_t>SCANNED)
            if indices.narrow:
                count = find_unmarked(marks, <const int32_t*>indices.data + start, X.n_dense, count, unsaved)
            else:
                count = find_unmarked(marks, <const int64_t*>indices.data + start, X.n_dense, count, unsaved)
            self.copy_records(first, False)  # those that were asked for before this scan
            first, start = self.count, start + SCANNED
            for j in unsaved[:count]:
                prefetch(record_of(&self.model, j))
                self.list_column(j)
                if marks:
                    marks[j >> 6] |= <uint64_t>1 << (j & 63)
        self.copy_records(first, False)
        return start >= stop

    def save(self, Matrix X):
        cdef bint has_memory
        with nogil:
            has_memory = self.save_rows(&X.storage)
        if not has_memory:
            raise MemoryError("no memory to make a call undoable")

    cpdef restore(self):
        self.copy_records(0, True)
        memcpy(self.model.counters, self.small, self.n_totals)
        memcpy(self.model.head, self.small + self.n_totals, self.n_head)
        self.state.head, self.state.records = self.head, self.records


cdef Journal open_journal(state, const Model* model, Py_ssize_t n_entries):
    cdef Journal journal = Journal.__new__(Journal)
    cdef Py_ssize_t h
    journal.model, journal.state, journal.head, journal.records = model[0], state, state.head, state.records
    journal.n_totals = sizeof(Counters) + 2 * model.n_outputs * sizeof(double)
    journal.n_head = (WEIGHTS + 2 * model.n_outputs) * model.capacity * sizeof(double)
    journal.saves_all = n_entries > SAVE_ALL * model.n_columns or spreads_rows(model)
    if n_entries > max(FEWEST_MARKED, model.n_columns // 256):
        journal.marks = Scratch(model.n_columns // 64 + 1)
    journal.small = <char*>malloc(journal.n_totals + journal.n_head)
    if journal.small == NULL or not journal.reserve(head_size(model)):
        raise MemoryError("no memory to make a call undoable")
    memcpy(journal.small, model.counters, journal.n_totals)
    memcpy(journal.small + journal.n_totals, model.head, journal.n_head)
    for h in range(head_size(model)):
        journal.list_column(<Py_ssize_t>line(model, COLUMN)[h])
    journal.copy_records(0, False)
    journal.n_first = count_aligned(model, model.n_columns)
    return journal


def start_journal(state, Py_ssize_t n_entries):
    """The journal for a chunk of so many entries."""
    cdef Model model = open_model(state)
    return open_journal(state, &model, n_entries)
