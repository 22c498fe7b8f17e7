# Tokens' attributes, as lists of strings or as dicts, turned into the arrays of a CSR matrix.
# A dict of names would cost a new string for each "key:value" and wait for memory at each look-up.
# So names are spelled into a buffer, and looked up a block at a time in a `Vocabulary`.
#
# Needs tables/cells, tables/vocabulary.

from cpython.exc cimport PyErr_CheckSignals
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.math cimport isfinite
from libc.stdint cimport INT32_MAX
from libc.stdlib cimport realloc

from collections.abc import Iterable, Mapping

import numpy as np

cdef enum:
    DEEPEST_NESTING = 100


@cython.final
cdef class Growing:
    """Memory that keeps its contents as it grows."""

    cdef char* data
    cdef Py_ssize_t capacity

    cdef inline char* room(self, Py_ssize_t n_bytes) except NULL:
        cdef void* moved
        if n_bytes >= self.capacity:
            moved = realloc(self.data, 2 * n_bytes + 1024)
            if moved == NULL:
                raise MemoryError(f"no memory for {n_bytes} bytes")
            self.data, self.capacity = <char*>moved, 2 * n_bytes + 1024
        return self.data

    def __dealloc__(self):
        free(self.data)


@cython.final
cdef class AttributeReader:
    """With `learn`, new names join the vocabulary; otherwise they are skipped."""

    cdef Vocabulary vocabulary
    cdef bint learn, weighted  # whether some value is not 1
    cdef Py_ssize_t count, n_pending
    cdef Py_ssize_t[CELL_BLOCK + 1] pending_starts
    cdef Growing pending, indices, values

    def __cinit__(self, Vocabulary vocabulary not None, bint learn):
        self.vocabulary, self.learn, self.pending = vocabulary, learn, Growing.__new__(Growing)
        self.indices, self.values = Growing.__new__(Growing), Growing.__new__(Growing)

    def read(self, list sequences not None):
        """(values or None, indices, starts), with a row for each token of a list of lists."""
        cdef Py_ssize_t s, t, row = 0
        start_array = np.zeros(sum(map(len, sequences)) + 1, np.int64)
        cdef int64_t[::1] starts = start_array
        for s, sequence in enumerate(sequences):
            PyErr_CheckSignals()
            for t, token in enumerate(<list?>sequence):
                try:
                    self.read_token(token, None, 0)
                except (ValueError, OverflowError) as error:
                    raise ValueError(f"Sequence {s}, token {t}: {error}") from None
                row = min(row + 1, starts.shape[0] - 1)
                starts[row] = self.count
        self.look_up_pending()
        return *self.known_entries(starts), start_array

    cdef tuple known_entries(self, int64_t[::1] starts):
        """The values and indices without the unknown names, with `starts` moved to match."""
        index_array, value_array = np.empty(self.count, np.int32), np.empty(self.count * self.weighted)
        cdef int32_t[::1] indices = index_array
        cdef double[::1] values = value_array
        cdef Py_ssize_t row, k = 0, kept = 0
        for row in range(1, starts.shape[0]):
            while k < starts[row]:
                indices[kept] = (<int32_t*>self.indices.data)[k]
                if self.weighted:
                    values[kept] = (<double*>self.values.data)[k]
                kept, k = kept + (indices[kept] >= 0), k + 1
            starts[row] = kept
        return value_array[:kept] if self.weighted else None, index_array[:kept]

    cdef int read_token(self, token, prefix, int depth) except -1:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"its dicts are nested over {DEEPEST_NESTING} deep.")
        if type(token) is dict:
            for key, value in (<dict>token).items():
                self.read_item(as_text(key) if prefix is None else f"{prefix}:{as_text(key)}", value, depth)
        elif type(token) is list:
            for key in <list>token:
                self.add(prefix, as_text(key), 1)
        elif isinstance(token, Mapping):
            self.read_token(dict(token), prefix, depth)
        elif isinstance(token, Iterable) and not isinstance(token, (str, bytes)):
            self.read_token(list(token), prefix, depth)
        else:
            raise ValueError(f"a token must be a list of attribute strings or a dict, not {token!r:.60}.")
        return 0

    cdef inline int read_item(self, name, value, int depth) except -1:
        if type(value) is not bool and type(value) is not float and type(value) is not int:
            if type(value) is str or isinstance(value, (str, bytes)):
                return self.add(name, as_text(value), 1)
            if isinstance(value, (list, set, frozenset, tuple)) or isinstance(value, Mapping):
                return self.read_token(value, name, depth + 1)
            if isinstance(value, np.complexfloating) or not hasattr(value, "__float__") or np.ndim(value):
                raise ValueError(f"{name!r} must be a string, a number or a boolean, not {value!r:.60}.")
        cdef double number = 1 if value is True else 0 if value is False else value
        if not isfinite(number):
            raise ValueError(f"{name!r} is NaN or infinity.")
        return self.add(None, name, number)

    cdef int add(self, prefix, key, double value) except -1:
        """Add the attribute `prefix:key`, or `key` if there is no prefix."""
        cdef Py_ssize_t k, n_head = -1, n_tail, start = self.pending_starts[self.n_pending]
        cdef const char* head = NULL
        if prefix is not None:
            head = PyUnicode_AsUTF8AndSize(prefix, &n_head)
        cdef const char* tail = PyUnicode_AsUTF8AndSize(key, &n_tail)
        cdef Py_ssize_t stop = start + n_head + 1 + n_tail
        cdef char* name = self.pending.room(stop + INLINE_BYTES) + start
        if head:
            memcpy(name, head, n_head)
            name[n_head] = b":"
        memcpy(name + n_head + 1, tail, n_tail)
        if self.weighted or value != 1:
            self.values.room(8 * (self.count + 1))
            for k in range(0 if self.weighted else self.count):
                (<double*>self.values.data)[k] = 1
            (<double*>self.values.data)[self.count], self.weighted = value, True
        self.count, self.n_pending = self.count + 1, self.n_pending + 1
        self.pending_starts[self.n_pending] = stop
        return self.look_up_pending() if self.n_pending == CELL_BLOCK else 0

    cdef int look_up_pending(self) except -1:
        cdef TextBlock block
        cdef int32_t* indices = <int32_t*>self.indices.room(4 * self.count) + self.count - self.n_pending
        cdef Py_ssize_t* starts = self.pending_starts
        cdef Py_ssize_t k
        block.is_padded = True
        for k in range(self.n_pending):
            block.texts[k] = Text(self.pending.data + starts[k], starts[k + 1] - starts[k])
        self.vocabulary.table.find(&block, self.n_pending, INT32_MAX, indices)
        for k in range(self.n_pending):
            if self.learn and indices[k] == UNSEEN:
                indices[k] = self.vocabulary.enter(block.texts[k], self.vocabulary.table.count)
        self.n_pending = 0
        return 0


cdef inline object as_text(name):
    if type(name) is str:
        return name
    if not isinstance(name, (str, bytes)):
        raise ValueError(f"the name of an attribute must be a string, not {name!r:.60}.")
    return name.decode() if isinstance(name, bytes) else "".join(name)
