# Tokens' attributes, as lists of strings or as dicts, turned into the arrays of a CSR matrix.
# A dict of names would cost a new string for each "key:value" and wait for memory at each look-up.
# So names are spelled into a buffer, and looked up a batch at a time in a `Vocabulary`'s hash table.
#
# Needs simd/vectors.

from cpython.exc cimport PyErr_CheckSignals
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.math cimport isfinite
from libc.stdint cimport INT32_MAX, uint32_t, uint64_t
from libc.stdlib cimport realloc

from collections.abc import Iterable, Mapping

import numpy as np

cdef enum:
    NAME_BATCH = 128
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


cdef struct Slot:
    uint32_t number  # the attribute's, plus 1; 0 if the slot is empty
    uint32_t start   # of its name in the text


cdef inline bint ends_name(const uint64_t* word) noexcept nogil:
    return (<const unsigned char*>word)[7] == 0xFF


cdef inline uint64_t hash_name(const uint64_t* name, uint64_t seed) noexcept nogil:
    while True:
        seed = (seed ^ name[0]) * 0x9E3779B97F4A7C15ULL
        seed ^= seed >> 32
        if ends_name(name):
            return seed * 0x9E3779B97F4A7C15ULL >> 32
        name += 1


@cython.final
cdef class AttributeReader:
    """With `learn`, new names join the vocabulary, which must start empty; otherwise they are skipped."""

    cdef object vocabulary
    cdef bint learn, weighted  # whether some value is not 1
    cdef uint64_t seed
    cdef Slot* slots
    cdef uint64_t* text
    cdef Py_ssize_t n_slots, n_words, n_names, count
    cdef Py_ssize_t n_pending
    cdef Py_ssize_t[NAME_BATCH + 1] pending_starts
    cdef Growing pending, learned_text, indices, values

    @cython.boundscheck(False)  # the text may be empty
    def __cinit__(self, vocabulary, bint learn):
        cdef const uint64_t[::1] text = vocabulary.text
        self.vocabulary, self.learn, self.seed = vocabulary, learn, vocabulary.seed
        self.text, self.n_words = <uint64_t*>&text[0], text.shape[0]
        self.pending, self.learned_text = Growing.__new__(Growing), Growing.__new__(Growing)
        self.indices, self.values = Growing.__new__(Growing), Growing.__new__(Growing)
        self.use_slots(vocabulary.slots)

    cdef int use_slots(self, const uint64_t[::1] slots) except -1:
        if slots is None or slots.shape[0] == 0:
            raise ValueError("The vocabulary has no hash table.")
        self.slots, self.n_slots = <Slot*>&slots[0], slots.shape[0]
        return 0

    @cython.boundscheck(False)  # the text may be empty
    def read(self, list sequences not None):
        """(values or None, indices, starts), with a row for each token of a list of lists."""
        cdef Py_ssize_t s, t, row = 0
        cdef uint64_t[::1] text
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
        if self.learn:
            text = self.vocabulary.text = np.empty(self.n_words, np.uint64)
            memcpy(&text[0], self.text, 8 * self.n_words)
            self.vocabulary.size = self.n_names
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
        cdef Py_ssize_t stop = start + (n_head + 1 + n_tail) // 8 + 1
        cdef char* name = self.pending.room(8 * stop) + 8 * start
        memset(self.pending.data + 8 * (stop - 1), 0xFF, 8)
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
        return self.look_up_pending() if self.n_pending == NAME_BATCH else 0

    cdef int look_up_pending(self) except -1:
        cdef uint64_t[NAME_BATCH] places
        cdef const uint64_t* names = <uint64_t*>self.pending.data
        cdef int32_t* indices = <int32_t*>self.indices.room(4 * self.count) + self.count - self.n_pending
        cdef Py_ssize_t k, length
        cdef Slot* slot
        if self.learn and 3 * (self.n_names + NAME_BATCH) > self.n_slots:
            self.grow_table()
        for k in range(self.n_pending):
            places[k] = hash_name(names + self.pending_starts[k], self.seed) & (self.n_slots - 1)
            prefetch(self.slots + places[k])
        for k in range(self.n_pending):
            prefetch(self.text + self.slots[places[k]].start)
        for k in range(self.n_pending):
            length = self.pending_starts[k + 1] - self.pending_starts[k]
            slot = self.find(names + self.pending_starts[k], length, places[k])
            if self.learn and not slot.number:
                self.enter(slot, names + self.pending_starts[k], length)
            indices[k] = slot.number - 1
        self.n_pending = 0
        return 0

    cdef inline Slot* find(self, const uint64_t* name, Py_ssize_t length, uint64_t place) except NULL:
        """The slot that holds a name, or else the first empty one from `place` on."""
        cdef Slot* slot
        cdef Py_ssize_t probe, k
        cdef uint64_t differs
        for probe in range(self.n_slots):
            slot = self.slots + ((place + probe) & (self.n_slots - 1))
            if not slot.number:
                return slot
            if slot.start + length <= self.n_words:
                differs = 0
                for k in range(length):
                    differs |= name[k] ^ self.text[slot.start + k]
                if not differs:
                    return slot
        raise ValueError("The vocabulary's hash table is broken.")

    cdef int enter(self, Slot* slot, const uint64_t* name, Py_ssize_t length) except -1:
        if self.n_words + length > INT32_MAX:
            raise ValueError("the names of the attributes take over 16 GiB.")
        self.text = <uint64_t*>self.learned_text.room(8 * (self.n_words + length))
        memcpy(self.text + self.n_words, name, 8 * length)
        self.n_names += 1
        slot[0] = Slot(self.n_names, self.n_words)
        self.n_words += length
        return 0

    cdef int grow_table(self) except -1:
        cdef Py_ssize_t k, start = 0, number = 0
        cdef const uint64_t* name
        self.vocabulary.slots = np.zeros(max(2 * self.n_slots, 4 * NAME_BATCH), np.uint64)
        self.use_slots(self.vocabulary.slots)
        for k in range(self.n_words):
            if ends_name(self.text + k):
                name, number = self.text + start, number + 1
                self.find(name, k + 1 - start, hash_name(name, self.seed))[0] = Slot(number, start)
                start = k + 1
        return 0


cdef inline object as_text(name):
    if type(name) is str:
        return name
    if not isinstance(name, (str, bytes)):
        raise ValueError(f"the name of an attribute must be a string, not {name!r:.60}.")
    return name.decode() if isinstance(name, bytes) else "".join(name)
