"""Compiling the kernels on first use, and calling them."""

import ctypes
import hashlib
import os
import platform
import tempfile
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError, run

import torch
from torch import Tensor

from tdtrain.files import cache_folder

SWITCH = "TDTRAIN_NATIVE"
SOURCES = Path(__file__).with_name("cpp")
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC", "-shared")
# Not -march=native: one cache may serve the unlike machines of a cluster.
INSTRUCTIONS = {"AVX2": ("-mavx2", "-mfma"), "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma")}


def instruction_set() -> str | None:
    """What the kernels would be compiled for, or None if they are off or do not suit this machine."""
    if os.environ.get(SWITCH) == "0" or platform.system() != "Linux":
        return None
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in INSTRUCTIONS else None


@cache
def library() -> ctypes.CDLL | None:
    if (instructions := instruction_set()) is None:
        return None
    try:
        return ctypes.CDLL(str(built(instructions)))
    except (OSError, RuntimeError, CalledProcessError) as error:
        cause = (
            f"{error.cmd[0]} failed. {error.stderr[:500]}" if isinstance(error, CalledProcessError) else error
        )
        warnings.warn(
            f"tdtrain could not compile its CPU kernels, so it uses PyTorch's, which are slower: {cause}\n"
            f"Install g++, or set {SWITCH}=0 to do without them.",
            stacklevel=1,
        )
        return None


def kernels_in_use() -> str | None:
    """Their instruction set. Asking compiles them, if that is still to do."""
    return None if library() is None else instruction_set()


def built(instructions: str) -> Path:
    command = [os.environ.get("CXX") or "g++", *FLAGS, *INSTRUCTIONS[instructions]]
    digest = hashlib.sha256(repr((command, platform.libc_ver())).encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    path = cache_folder("kernels") / f"{digest.hexdigest()[:20]}.so"
    if not (path.exists() and _is_whole(path.read_bytes())):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # other processes may be at it too
            fresh, sources = Path(folder, path.name), sorted(SOURCES.glob("*.cpp"))
            run([*command, *sources, "-o", fresh], check=True, capture_output=True, text=True)
            compiled = fresh.read_bytes()
            fresh.write_bytes(compiled + hashlib.sha256(compiled).digest())
            fresh.replace(path)
    return path


def _is_whole(stored: bytes) -> bool:
    """Loading a damaged library kills the process, so each ends in its checksum, which the loader ignores."""
    return hashlib.sha256(stored[:-32]).digest() == stored[-32:]


def addresses(tensors: Sequence[Tensor]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors])


def call(name: str, *arguments: object) -> None:
    """A tensor goes as its address, None as null, an int in 64 bits and a float as a double.

    Every kernel first takes the number of threads.
    """
    kernel = getattr(library(), name)
    if kernel.argtypes is None:
        kinds = (ctypes.c_double if isinstance(x, float) else ctypes.c_void_p for x in arguments)
        kernel.restype, kernel.argtypes = None, [ctypes.c_int64, *kinds]
    kernel(torch.get_num_threads(), *[x.data_ptr() if isinstance(x, Tensor) else x for x in arguments])
