"""The bytes of a saved model: a header, JSON, raw arrays and a checksum.

Nothing is compressed or stored by reference, so the contents cannot be larger than the file.
"""

import hashlib
import json
import os
import re
import secrets
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, BinaryIO

import numpy as np

from fastglm._threads import run_all
from fastglm._typing import Array

MAGIC = b"\x89FASTGLM"
VERSION = 2
HEADER = struct.Struct("<8sQQ")  # the magic, the version, and the bytes of JSON
CHECKSUM_SIZE = hashlib.sha256().digest_size
LARGE = 2**20  # bytes that are worth hashing while the disk writes them
DTYPE = re.compile(r"[<|][biufcSU][1-9]\d{0,8}|<[mM]8(\[([1-9]\d{0,8})?[A-Za-z]{1,2}\])?", re.ASCII)


def pieces(document: dict[str, Any], arrays: list[Array], version: int = VERSION) -> Iterator[Any]:
    """The buffers that make up a file, but for its checksum."""
    arrays = [array.astype(array.dtype.newbyteorder("<"), copy=False) for array in arrays]
    orders = ["F" if array.flags.fnc else "C" for array in arrays]
    table = [
        {"dtype": a.dtype.str, "shape": a.shape, "order": o} for a, o in zip(arrays, orders, strict=True)
    ]
    text = json.dumps(document | {"arrays": table}, allow_nan=False, separators=(",", ":")).encode()
    yield HEADER.pack(MAGIC, version, len(text))
    yield text
    for array in arrays:
        yield array.ravel("F" if array.flags.fnc else "C").view(np.uint8)


def checksum_of(buffers: list[Any]) -> bytes:
    checksum = hashlib.sha256()
    for buffer in buffers:
        checksum.update(buffer)
    return checksum.digest()


def write(path: str | os.PathLike[str], document: dict[str, Any], arrays: list[Array]) -> None:
    """Write a new file beside `path` and then rename it, so that `path` is whole at every moment."""
    target, mode = os.path.realpath(path) if os.path.islink(path) else os.fspath(path), None  # a link stays
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(mode := os.stat(target).st_mode):
            raise ValueError(
                f"Cannot save to {os.fspath(path)!r}, which is a folder or a device and not a file."
            )
    draft = os.path.join(os.path.dirname(target), f".fastglm-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                os.chmod(draft, stat.S_IMODE(mode))  # a private model stays private
            _write_sealed(file, list(pieces(document, arrays)))
        os.replace(draft, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError):
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        raise


def _write_sealed(file: BinaryIO, buffers: list[Any]) -> None:
    """Unless it is on disk before the rename, a power cut could leave neither the old file nor the new."""

    def flush(buffers: list[Any]) -> None:
        file.writelines(buffers)
        file.flush()
        os.fsync(file.fileno())

    if sum(map(len, buffers)) < LARGE:
        flush([*buffers, checksum_of(buffers)])
    else:
        tasks: list[Any] = [partial(checksum_of, buffers), partial(flush, buffers)]
        flush(run_all(tasks)[:1])


def refuse_newer(version: int) -> None:
    if version > VERSION:
        raise ValueError(f"it has the newer format {version}, and this fastglm reads {VERSION}. Upgrade it.")


def read(path: str | os.PathLike[str]) -> tuple[int, Any, list[Array]]:
    """The version, the document and the arrays."""
    with open(os.fspath(path), "rb") as file:
        header = file.read(HEADER.size)
        if not header.startswith(MAGIC):
            raise ValueError("it is not a file that fastglm's save wrote.")
        version, text_size = HEADER.unpack(header.ljust(HEADER.size, b"\0"))[1:]
        refuse_newer(version)
        rest = memoryview(file.read())
    body = rest[:-CHECKSUM_SIZE]
    if checksum_of([header, body]) != rest[-CHECKSUM_SIZE:] or not version:
        raise ValueError("it is cut short or damaged: its checksum is wrong.")
    try:
        document = json.loads(str(body[:text_size], "ascii"))
        return version, document, list(_arrays(document.pop("arrays"), body[text_size:], len(body)))
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"it is malformed ({type(error).__name__}: {error!s:.200}).") from None


def _arrays(table: Any, data: memoryview, file_size: int) -> Iterator[Array]:
    for entry in table:
        shape, order = entry["shape"], entry["order"]
        if not DTYPE.fullmatch(entry["dtype"]) or order not in ("C", "F"):
            raise ValueError("an array has an unknown dtype or order")
        dtype = np.dtype(entry["dtype"])
        check_shape(shape, 8 * file_size // dtype.itemsize)
        size = prod(shape) * dtype.itemsize
        stored, data = data[:size], data[size:]
        if dtype.kind == "U" and np.frombuffer(stored, "<u4").max(initial=0) > sys.maxunicode:
            raise ValueError("an array of strings is not Unicode")
        yield np.frombuffer(stored, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="))
    if len(data):
        raise ValueError("there are more bytes than the arrays take")


def check_shape(shape: Any, most: int) -> None:
    """Even an empty array may not claim long axes, since loops and allocations follow them."""
    is_shape = type(shape) is list and len(shape) <= 32 and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or prod(n or 1 for n in shape) > most:
        raise ValueError("an array has an impossible shape")
