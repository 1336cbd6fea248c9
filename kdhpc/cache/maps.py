"""A copy-on-write map of a range of a file. Python's own `mmap` would hold a file open for as long as it lives."""

import ctypes
import mmap
import os
import weakref

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
MAP_FAILED = ctypes.c_void_p(-1).value


class _Map:
    """The base of the arrays that view it, so it ends with the last of them."""

    def __init__(self, address: int, length: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (length,), "data": (address, False)}
        weakref.finalize(self, _libc.munmap, address, length).atexit = False


def private_map(descriptor: int, start: int, size: int) -> np.ndarray:
    """Writable bytes. Writing to them changes neither the file nor any other map of it."""
    lead = start % mmap.PAGESIZE
    length = lead + size
    address = _libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, start - lead)
    if address == MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Map(address, length))[lead:]
