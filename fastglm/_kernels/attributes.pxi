# Tokens' attributes, as lists of strings or as dicts, turned into the arrays of a CSR matrix.

from cpython.dict cimport PyDict_GetItemWithError
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport PyObject
from libc.math cimport isfinite

from collections.abc import Iterable, Mapping

import numpy as np


@cython.final
cdef class AttributeReader:
    """`columns` maps names to numbers. With `learn` new names join it; otherwise they are skipped."""

    cdef dict columns
    cdef bint learn
    cdef Py_ssize_t count
    cdef int32_t[::1] indices
    cdef double[::1] values
    cdef object index_array, value_array  # the second is None while all values are 1

    def __cinit__(self, dict columns not None, bint learn):
        self.columns, self.learn = columns, learn
        self.indices = self.index_array = np.empty(1024, np.int32)

    def read(self, list sequences not None):
        """(values or None, indices, starts), with a row for each token of a list of lists."""
        cdef Py_ssize_t s, t, row = 0
        start_array = np.zeros(sum(map(len, sequences)) + 1, np.int64)
        cdef int64_t[::1] starts = start_array
        for s, sequence in enumerate(sequences):
            PyErr_CheckSignals()
            for t, token in enumerate(<list?>sequence):
                try:
                    self.read_token(token, None)
                except (ValueError, OverflowError, RecursionError) as error:
                    raise ValueError(f"Sequence {s}, token {t}: {error}") from None
                row = min(row + 1, starts.shape[0] - 1)
                starts[row] = self.count
        values = None if self.value_array is None else self.value_array[: self.count]
        return values, self.index_array[: self.count], start_array

    cdef int read_token(self, token, prefix) except -1:
        if type(token) is dict:
            for key, value in (<dict>token).items():
                self.read_item(attribute_name(prefix, key), value)
        elif type(token) is list:
            for key in <list>token:
                self.add(attribute_name(prefix, key), 1)
        elif isinstance(token, Mapping):
            self.read_token(dict(token), prefix)
        elif isinstance(token, Iterable) and not isinstance(token, (str, bytes)):
            self.read_token(list(token), prefix)
        else:
            raise ValueError(f"a token must be a list of attribute strings or a dict, not {token!r:.60}.")
        return 0

    cdef int read_item(self, name, value) except -1:
        if isinstance(value, (str, bytes)):
            return self.add(attribute_name(name, value), 1)
        if type(value) is not bool and type(value) is not float and type(value) is not int:
            if isinstance(value, (Mapping, list, set, frozenset, tuple)):
                if len(name) > 2000 and name.count(":") > 1000:
                    raise ValueError("its dicts are nested over 1,000 deep.")
                return self.read_token(value, name)
            if isinstance(value, np.complexfloating) or not hasattr(value, "__float__") or np.ndim(value):
                raise ValueError(f"{name!r} must be a string, a number or a boolean, not {value!r:.60}.")
        if not isfinite(<double>value):
            raise ValueError(f"{name!r} is NaN or infinity.")
        return self.add(name, value)

    cdef inline int add(self, name, double value) except -1:
        cdef PyObject* column = PyDict_GetItemWithError(self.columns, name)
        if column == NULL and not self.learn:
            return 0
        if self.count == self.indices.shape[0] or (value != 1 and self.value_array is None):
            self.make_room(value != 1)
        if column == NULL:
            self.indices[self.count] = self.columns[name] = len(self.columns)
        else:
            self.indices[self.count] = <object>column
        if self.value_array is not None:
            self.values[self.count] = value
        self.count += 1
        return 0

    cdef int make_room(self, bint needs_values) except -1:
        cdef Py_ssize_t size = max(2 * self.count, 1024)
        indices = np.empty(size, np.int32)
        indices[: self.count] = self.index_array[: self.count]
        self.indices = self.index_array = indices
        if needs_values or self.value_array is not None:
            values = np.empty(size)
            values[: self.count] = 1 if self.value_array is None else self.value_array[: self.count]
            self.values = self.value_array = values
        return 0


cdef inline object attribute_name(prefix, key):
    if type(key) is not str:
        if not isinstance(key, (str, bytes)):
            raise ValueError(f"the name of an attribute must be a string, not {key!r:.60}.")
        key = key.decode() if isinstance(key, bytes) else "".join(key)
    return key if prefix is None else <str>prefix + ":" + <str>key
