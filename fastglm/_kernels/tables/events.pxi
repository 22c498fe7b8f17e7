# One row that comes as a dict, encoded in one call. Anything unusual, and every error, is left to the
# general reader, which gives the same entries in the same order.
#
# Needs simd/vectors, matrix/storage, tables/arrow, tables/cells, tables/murmur, tables/vocabulary,
# tables/features.

from cpython.dict cimport PyDict_GetItemWithError
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport PyObject
from libc.math cimport isfinite

cdef frozenset NUMPY_SCALARS = frozenset([np.dtype(code).type for code in "?bBhHiIlLqQfdU"])
cdef object ABSENT = object()


cdef struct EventRow:
    double* dense
    float* values
    int32_t* indices
    Py_ssize_t n_dense, n_entries


cdef inline void append_to_event(EventRow* row, int32_t column, bint is_one) noexcept:
    row.indices[row.n_entries], row.values[row.n_entries] = column, is_one
    row.n_entries += 1


cdef inline object value_in(dict event, key):
    cdef PyObject* found = PyDict_GetItemWithError(event, key)
    value = <object>found if found else ABSENT
    if type(value) is str or type(value) is float or value is None or type(value) not in NUMPY_SCALARS:
        return value
    return value.item()


cdef class Field(Placed):
    """Reads one number or entry of an event."""

    cdef object key

    cdef bint read(self, dict event, EventRow* row) except -1:
        return False


@cython.final
cdef class NumberField(Field):
    cdef bint fills

    def __cinit__(self, key, bint fills):
        self.key, self.fills = key, fills

    cdef bint read(self, dict event, EventRow* row) except -1:
        value = value_in(event, self.key)
        cdef double number = NAN
        cdef int overflow = 0
        if type(value) is float or type(value) is bool:
            number = value
        elif type(value) is int:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
        elif value is not None:
            return False
        if number != number and self.fills:
            number = 0
        row.dense[row.n_dense] = number
        row.n_dense += 1
        return isfinite(number) and not overflow


@cython.final
cdef class BlankField(Field):
    cdef int32_t column

    def __cinit__(self, key, int32_t column):
        self.key, self.column = key, column

    cdef bint read(self, dict event, EventRow* row) except -1:
        value = value_in(event, self.key)
        if is_blank(value):
            append_to_event(row, self.first + self.column, True)
        return True


@cython.final
cdef class LevelField(Field):
    """`texts` and `others` are those of a `LevelIndex`."""

    cdef Vocabulary texts
    cdef dict others
    cdef int32_t limit
    cdef bint allows_unseen

    def __cinit__(
        self, key, Vocabulary texts not None, dict others not None, int32_t limit, bint allows_unseen
    ):
        self.key, self.texts, self.others = key, texts, others
        self.limit, self.allows_unseen = limit, allows_unseen

    cdef bint read(self, dict event, EventRow* row) except -1:
        value = value_in(event, self.key)
        cdef Text text
        cdef int32_t column
        cdef bint may_be_unseen = self.allows_unseen
        if type(value) is str or is_blank(value):
            if not spell(value, &text, NULL):
                return False
            column = self.texts.table.number_of(text, murmur(text, TABLE_SEED), self.limit)
            may_be_unseen &= not self.others  # else its type may have changed
        elif type(value) in (int, bool) or (type(value) is float and abs(value) < 2.0**53):  # else rounded
            column, may_be_unseen = self.others.get(value, UNSEEN), False
        else:
            return False
        if self.limit:
            append_to_event(row, self.placed(max(column, 0)), column >= 0)
        return NO_COLUMN <= column < self.limit or (column == UNSEEN and may_be_unseen)


@cython.final
cdef class HashedField(Field):
    cdef tuple keys
    cdef uint32_t[MOST_CROSSED] seeds
    cdef uint32_t mask

    def __cinit__(self, int bits, tuple keys not None):
        self.keys, self.mask = keys[:MOST_CROSSED], (1 << bits) - 1
        for c, key in enumerate(self.keys):
            self.seeds[c] = column_seed(key)

    cdef bint read(self, dict event, EventRow* row) except -1:
        cdef Text text
        cdef char[MOST_DIGITS] digits
        cdef uint32_t own, hash = 0
        cdef Py_ssize_t c
        for c in range(len(self.keys)):
            value = value_in(event, self.keys[c])
            if not spell(value, &text, digits):
                return False
            own = murmur(text, self.seeds[c])
            hash = murmur_crossed(hash, own) if c else own
        append_to_event(row, self.first + (hash & self.mask), True)
        return True


cdef inline bint spell(value, Text* text, char* digits) except -1:
    """Whether the value is a string, an integer or a blank, and if so its text."""
    cdef int overflow = 0
    cdef int64_t number
    if type(value) is str:
        try:
            text.data = PyUnicode_AsUTF8AndSize(value, &text.size)
        except UnicodeEncodeError:
            return False
    elif type(value) is int:
        number = PyLong_AsLongLongAndOverflow(value, &overflow)
        text[0] = spelled_integer(number, number < 0, digits)
    elif is_blank(value):
        text[0] = Text(BLANK_TEXT, 1)
    else:
        return False
    return not overflow


@cython.final
cdef class EventReader:
    cdef tuple fields
    cdef Py_ssize_t n_sparse

    def __cinit__(self, fields, Py_ssize_t n_sparse):
        self.fields, self.n_sparse = tuple([<Field?>field for field in fields]), n_sparse

    def __call__(self, dict event not None):
        """The row as a `Matrix`, or None."""
        cdef Py_ssize_t n = len(self.fields)
        cdef Scratch memory = Scratch(2 * n + 1)
        cdef int32_t* starts = <int32_t*>(memory.data + 2 * n)
        cdef EventRow row = EventRow(memory.data, <float*>(memory.data + n), starts - n, 0, 0)
        for field in self.fields:
            if not (<Field>field).read(event, &row):
                return None
        cdef Matrix matrix = Matrix.__new__(Matrix, 1, None, None, None)
        cdef Storage* X = &matrix.storage
        matrix.arrays, starts[1] = memory, row.n_entries
        X.n_dense, X.n_sparse, X.n_indices = row.n_dense, self.n_sparse, row.n_entries
        X.rows = Strip(<const char*>row.dense, 8 * row.n_dense, False)
        X.values = Strip(<const char*>row.values, 4, True)
        X.indices = Strip(<const char*>row.indices, 4, True)
        X.starts = Strip(<const char*>starts, 4, True)
        return matrix


def narrowed(Matrix matrix not None):
    """A few rows with a column of its own for each stored entry, and the column that each of those was."""
    cdef Matrix narrow = Matrix.__new__(Matrix, matrix.storage.n_rows, None, None, None)
    cdef const Storage* X = &matrix.storage
    cdef Py_ssize_t k, n_dense = X.n_dense
    cdef Scratch memory = Scratch(X.n_indices)
    column_array = np.empty(n_dense + X.n_indices, np.int64)
    cdef int64_t* columns = <int64_t*>layout_of(column_array).strip.data
    if X.columns:
        narrow.allocate_columns(n_dense)
        memcpy(narrow.storage.columns, X.columns, n_dense * sizeof(Strip))
    cdef Strip* own_columns = narrow.storage.columns
    narrow.storage, narrow.arrays = X[0], (matrix, memory)
    narrow.storage.columns, narrow.storage.n_sparse = own_columns, X.n_indices
    narrow.storage.indices = Strip(<const char*>memory.data, 8, False)
    for k in range(n_dense):
        columns[k] = k
    for k in range(X.n_indices):
        columns[n_dense + k], (<int64_t*>memory.data)[k] = n_dense + index_at(&X.indices, k), k
    return narrow, column_array
