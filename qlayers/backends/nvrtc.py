"""Compiling CUDA C++ with NVRTC, the compiler library that comes with torch's CUDA builds, and caching it on disk."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from qlayers.backends import KernelFailure

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _candidates() -> Iterator[str]:
    """Paths at which to look for NVRTC: in NVIDIA's wheels, and then by name, in case torch has loaded it."""
    wheels = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", None) or ()
    for major in [torch.version.cuda.partition(".")[0]] if torch.version.cuda else ["13", "12"]:
        name = f"nvrtc64_{major}0_0.dll" if os.name == "nt" else f"libnvrtc.so.{major}"
        yield from [str(path) for folder in wheels for path in Path(folder).glob(f"*/lib/{name}")]
        yield name


@functools.cache
def library() -> ctypes.CDLL:
    problems = []
    for candidate in _candidates():
        try:
            if os.path.isabs(candidate):  # NVRTC loads its builtins by name, and may not search its own folder
                for builtins in Path(candidate).parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
            loaded = ctypes.CDLL(candidate)
        except OSError as error:
            problems.append(str(error))
        else:
            loaded.nvrtcGetErrorString.restype = ctypes.c_char_p
            return loaded
    raise KernelFailure(f"cannot be compiled without NVRTC ({problems[0]}); install a CUDA build of torch")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        raise KernelFailure(f"cannot be compiled: {function} gave {library().nvrtcGetErrorString(status).decode()}")


def _version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _target(capability: int) -> str:
    """The target: machine code if NVRTC knows the GPU, and for a newer one PTX, which the driver compiles."""
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", known)
    if capability < min(known):
        raise KernelFailure(f"cannot be compiled for sm_{capability}: NVRTC {_version()} starts at sm_{min(known)}")
    return f"sm_{capability}" if capability in known else f"compute_{max([x for x in known if x < capability])}"


def _texts(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*[text.encode() for text in texts])


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, content)
    return content.raw


def _compile(files: Mapping[str, str], options: Sequence[str], kind: str) -> bytes:
    (name, *headers), program = files, ctypes.c_void_p()
    included = len(headers), _texts([files[header] for header in headers]), _texts(headers)
    _call("nvrtcCreateProgram", ctypes.byref(program), files[name].encode(), name.encode(), *included)
    try:
        if status := library().nvrtcCompileProgram(program, len(options), _texts(options)):
            lines = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").splitlines()
            cause = next((line for line in lines if "error" in line), library().nvrtcGetErrorString(status).decode())
            raise KernelFailure(f"does not compile with NVRTC {_version()}: {cause}")
        return _output(program, kind)
    finally:
        library().nvrtcDestroyProgram(ctypes.byref(program))


def _cache_folder() -> Path:
    if folder := os.environ.get("QLAYERS_CACHE"):
        return Path(folder, "cuda")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qlayers", "cuda")


def build(files: Mapping[str, str], capability: int, options: Sequence[str] = ()) -> bytes:
    """Compile for a GPU of this compute capability, such as 90, and return the image that the driver loads.

    `files` maps names to contents: first the source, and then each header that it includes. A cache that is damaged or
    cannot be written only costs time. Any other failure raises `KernelFailure`.
    """
    target = _target(capability)
    options = ["--std=c++17", f"--gpu-architecture={target}", *options]
    path = _cache_folder() / hashlib.sha256(repr((files, options, _version())).encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(image := stored[_CHECKSUM_BYTES:]).digest():
            return image
    image = _compile(files, options, "CUBIN" if target.startswith("sm_") else "PTX")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # other processes never see half a file
            (scratch := Path(folder, path.name)).write_bytes(hashlib.sha256(image).digest() + image)
            scratch.replace(path)
    return image
