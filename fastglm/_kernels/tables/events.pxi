# One row that comes as a dict, encoded in one call. Anything unusual, and every error, is left to the
# general reader, which gives the same entries in the same order.
#
# Needs matrix/storage, simd/vectors, tables/arrow, tables/cells, tables/features, tables/murmur,
# tables/vocabulary.

from cpython.object cimport PyObject, PyTypeObject
from libc.math cimport isfinite

# Under the limited API each change of a reference count is a call, so values stay borrowed pointers.
cdef extern from "Python.h":
    PyObject* Py_None
    PyTypeObject PyUnicode_Type, PyFloat_Type, PyLong_Type, PyBool_Type
    PyTypeObject* type_of "Py_TYPE" (PyObject*)
    PyObject* borrowed_item "PyDict_GetItemWithError" (PyObject*, PyObject*) except? NULL
    const char* borrowed_utf8 "PyUnicode_AsUTF8AndSize" (PyObject*, Py_ssize_t*)
    double borrowed_float "PyFloat_AsDouble" (PyObject*)
    int64_t borrowed_integer "PyLong_AsLongLongAndOverflow" (PyObject*, int*)
    Py_ssize_t reference_count "Py_REFCNT" (PyObject*)
    void PyErr_Clear()

cdef frozenset NUMPY_SCALARS = frozenset([np.dtype(code).type for code in "?bBhHiIlLqQfd"])


cdef enum ValueKind:
    UNUSUAL_VALUE, BLANK_VALUE, TEXT_VALUE, INTEGER_VALUE, FLAG_VALUE, FLOAT_VALUE


cdef struct Value:
    ValueKind kind
    Text text  # of a string or a blank
    int64_t integer
    double number  # NaN for a blank


cdef struct EventRow:
    PyObject* event
    double* dense  # NaN where it is blank, until every field has been read
    float* values
    int32_t* indices
    Py_ssize_t n_dense, n_entries


cdef inline void append_to_event(EventRow* row, int32_t column, bint is_one) noexcept:
    row.indices[row.n_entries], row.values[row.n_entries] = column, is_one
    row.n_entries += 1


cdef inline int read_value(PyObject* found, Value* value) except -1:
    cdef PyTypeObject* kind = type_of(found) if found else NULL
    cdef int overflow = 0
    value.kind = UNUSUAL_VALUE
    if kind == &PyUnicode_Type:
        value.text.data = borrowed_utf8(found, &value.text.size)
        if value.text.data:
            value.kind = TEXT_VALUE
        else:
            PyErr_Clear()
    elif kind == &PyFloat_Type or found == Py_None:
        value.number, value.text = NAN if found == Py_None else borrowed_float(found), Text(BLANK_TEXT, 1)
        value.kind = FLOAT_VALUE if value.number == value.number else BLANK_VALUE
    elif kind == &PyLong_Type or kind == &PyBool_Type:
        value.integer = borrowed_integer(found, &overflow)
        value.number = <double>value.integer
        value.kind = UNUSUAL_VALUE if overflow else INTEGER_VALUE if kind == &PyLong_Type else FLAG_VALUE
    elif kind:
        read_numpy_value(<object>found, value)
    return 0


cdef int read_numpy_value(scalar, Value* value) except -1:
    if type(scalar) in NUMPY_SCALARS:
        item = scalar.item()
        read_value(<PyObject*>item, value)
    return 0


cdef class Field(Placed):
    """Reads one number or entry of an event, and says whether it could."""

    cdef object key

    cdef bint read(self, EventRow* row) except -1:
        return False


@cython.final
cdef class NumberField(Field):
    cdef bint fills

    def __cinit__(self, key, bint fills):
        self.key, self.fills = key, fills

    cdef bint read(self, EventRow* row) except -1:
        cdef Value value
        read_value(borrowed_item(row.event, <PyObject*>self.key), &value)
        if value.kind == UNUSUAL_VALUE or value.kind == TEXT_VALUE:
            return False
        row.dense[row.n_dense] = value.number
        row.n_dense += 1
        return self.fills if value.kind == BLANK_VALUE else isfinite(value.number)


@cython.final
cdef class BlankField(Field):
    """The indicator of the number that the field with the same key has read."""

    cdef int32_t column
    cdef Py_ssize_t source

    def __cinit__(self, key, int32_t column):
        self.key, self.column = key, column

    cdef bint read(self, EventRow* row) except -1:
        if not 0 <= self.source < row.n_dense:
            return False
        if row.dense[self.source] != row.dense[self.source]:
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

    cdef bint read(self, EventRow* row) except -1:
        cdef Value value
        cdef int32_t column
        cdef bint is_like_levels  # else its type may have changed, which is worse than being unseen
        read_value(borrowed_item(row.event, <PyObject*>self.key), &value)
        if value.kind == TEXT_VALUE or value.kind == BLANK_VALUE:
            column = self.texts.table.number_of(value.text, murmur(value.text, TABLE_SEED), self.limit)
            is_like_levels = column == UNSEEN and not self.others
        elif value.kind == UNUSUAL_VALUE or (value.kind == FLOAT_VALUE and not is_exact(value.number)):
            return False
        else:
            level = <object>value.number if value.kind == FLOAT_VALUE else <object>value.integer
            column = self.others.get(level, UNSEEN)
            is_like_levels = len(self.others) > 0
        if column >= self.limit:
            return False
        if self.limit:
            append_to_event(row, self.placed(max(column, 0)), column >= 0)
        return column >= NO_COLUMN or (column == UNSEEN and self.allows_unseen and is_like_levels)


cdef inline bint is_exact(double number) noexcept:
    """Whether it cannot be a rounded integer, as pandas makes of one in a row with floats."""
    return -2.0**53 < number < 2.0**53


@cython.final
cdef class HashedField(Field):
    cdef PyObject* keys[MOST_CROSSED]  # which the tuple `key` keeps alive
    cdef uint32_t[MOST_CROSSED] seeds
    cdef Py_ssize_t n_keys
    cdef uint32_t mask

    def __cinit__(self, int bits, tuple keys not None):
        self.key, self.mask = keys, (1 << bits) - 1
        for key in keys[:MOST_CROSSED]:
            self.keys[self.n_keys], self.seeds[self.n_keys] = <PyObject*>key, column_seed(key)
            self.n_keys += 1

    cdef bint read(self, EventRow* row) except -1:
        cdef Value value
        cdef char[MOST_DIGITS] digits
        cdef uint32_t own, hash = 0
        cdef Py_ssize_t c
        for c in range(self.n_keys):
            read_value(borrowed_item(row.event, self.keys[c]), &value)
            if value.kind == INTEGER_VALUE:
                value.text = spelled_integer(value.integer, value.integer < 0, digits)
            elif value.kind != TEXT_VALUE and value.kind != BLANK_VALUE:
                return False
            own = murmur(value.text, self.seeds[c])
            hash = murmur_crossed(hash, own) if c else own
        append_to_event(row, self.first + (hash & self.mask), True)
        return True


@cython.final
cdef class EventReader:
    """The fields of the numbers come first."""

    cdef tuple held
    cdef Scratch memory
    cdef Matrix last  # which serves again once its caller has let go of it
    cdef void** fields
    cdef Py_ssize_t n_fields, n_sparse

    def __cinit__(self, fields, Py_ssize_t n_sparse):
        cdef Field field
        self.held, self.n_sparse = tuple(fields), n_sparse
        self.memory = Scratch(len(self.held))
        self.fields, sources = <void**>self.memory.data, {}
        for field in self.held:
            if type(field) is NumberField:
                sources[field.key] = self.n_fields
            elif type(field) is BlankField:
                (<BlankField>field).source = sources.get(field.key, -1)
            self.fields[self.n_fields] = <void*>field
            self.n_fields += 1

    def read(self, dict event not None):
        """The row as a `Matrix`, or None."""
        cdef Py_ssize_t k, n = self.n_fields
        cdef Matrix matrix
        if self.last is None or reference_count(<PyObject*>self.last) > 1:
            matrix = Matrix(1, None, None, None)
            matrix.arrays = Scratch(2 * n + 1)
            self.last = matrix
        else:
            matrix = self.last
        cdef Scratch memory = <Scratch>matrix.arrays
        cdef int32_t* starts = <int32_t*>(memory.data + 2 * n)
        cdef float* values = <float*>(memory.data + n)
        cdef EventRow row = EventRow(<PyObject*>event, memory.data, values, starts - n, 0, 0)
        for k in range(n):
            if not (<Field>self.fields[k]).read(&row):
                return None
        for k in range(row.n_dense):
            row.dense[k] = row.dense[k] if row.dense[k] == row.dense[k] else 0
        cdef Storage* X = &matrix.storage
        starts[1] = row.n_entries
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
