"""Loading and launching compiled CUDA code through the driver, in the context that torch uses."""

import ctypes
import functools
import os
from ctypes import byref, c_void_p

import torch

from qlayers.backends import KernelFailure

_OUT_OF_MEMORY = 2


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        raise KernelFailure(f"cannot reach the CUDA driver ({error})") from error


def _call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, byref(text))
        message = f"cannot be started: {function} gave error {status}, {(text.value or b'unknown').decode()}"
        raise torch.OutOfMemoryError(f"a kernel {message}") if status == _OUT_OF_MEMORY else KernelFailure(message)


class Function:
    """A kernel that is loaded on one device. It is never unloaded, since a CUDA graph may refer to it."""

    def __init__(self, image: bytes, name: str, device_index: int) -> None:
        device, module = ctypes.c_int(), c_void_p()
        self._context, self._handle = c_void_p(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), device_index)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._call_in_context("cuModuleLoadData", byref(module), image)
        self._call_in_context("cuModuleGetFunction", byref(self._handle), module, name.encode())

    def _call_in_context(self, function: str, *arguments: object) -> None:
        """Call the driver in this device's context. The thread may have another device's context, or none yet."""
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call(function, *arguments)
        finally:
            library().cuCtxPopCurrent_v2(byref(c_void_p()))

    def launch(self, blocks: int, threads: int, shared_bytes: int, stream: int, *arguments: ctypes.Structure) -> None:
        """Queue the kernel. This neither waits nor allocates, and copies the arguments, so a graph can capture it."""
        addresses = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        geometry = blocks, 1, 1, threads, 1, 1, shared_bytes
        self._call_in_context("cuLaunchKernel", self._handle, *geometry, c_void_p(stream), addresses, None)
