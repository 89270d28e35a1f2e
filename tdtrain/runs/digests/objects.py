"""A digest of any Python object: its class's code, its attributes, and all that those hold."""

import copyreg
import hashlib
import io
import logging
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tdtrain.runs.digests import arrays, code

PLAIN = {type(None), type(...), bool, int, float, complex, str}
TOOLS = (logging.Logger, RemovableHandle, io.TextIOWrapper, type(threading.Lock()), type(threading.RLock()))
FOREIGN_TOOLS = ("lightning.Trainer", "lightning.fabric.loggers.Logger", "wandb.Run")
"""These and `TOOLS` serve a run without deciding its result."""
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_STATE = {*vars(nn.Module()), "_compiled_call_impl", "_device"} - {"_parameters", "_buffers"}


class Seen(NamedTuple):
    value: Any
    """Kept, so that its id is not used again."""
    digest: bytes


_AS_GIVEN: dict[tuple[int, bytes], bytes] = {}
"""By an object's id and its digest as tdtrain left it, its digest as tdtrain was given it."""


class Walk:
    """One digest. Equal objects get equal ones in any process, wherever they lie and whatever they share."""

    def __init__(self, root: Any, before: dict[int, Seen] | None = None) -> None:
        self.opaque: list[str] = []
        """The classes of the objects whose contents could not be read."""
        self._root, self._before, self._seen = root, before or {}, dict[int, Seen]()
        try:
            self.digest = self._of(root).hex()
        except RecursionError:
            self.digest, self.opaque = "", ["structure that is too deep"]
        self._seen = {place: seen for place, seen in self._seen.items() if _has_state(seen.value)}

    def accept_changes(self) -> None:
        """What has been done to these very objects since the walk will not count as a change to them."""
        if self._seen and not self.opaque:
            Walk(self._root, self._seen)

    def _of(self, value: Any) -> bytes:
        if type(value) in PLAIN or (type(value) in (list, tuple) and PLAIN.issuperset(map(type, value))):
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) is bytes:
            return hashlib.sha256(b"bytes" + value).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = Seen(value, b"itself")
            n_opaque, digest = len(self.opaque), self._of_parts(value)
            if given := self._as_given(value, digest):
                del self.opaque[n_opaque:]  # such as a connection that `setup` opened
            self._seen[id(value)] = Seen(value, given or digest)
        return self._seen[id(value)].digest

    def _of_parts(self, value: Any) -> bytes:
        digest = hashlib.sha256()
        try:
            for part in self._parts(value):
                digest.update(self._of(part))
        except RecursionError:
            raise
        except Exception:  # whatever an object raises when it is asked for its state
            self.opaque.append(type(value).__name__)
        return digest.digest()

    def _as_given(self, value: Any, digest: bytes) -> bytes | None:
        state = id(value), digest
        if (before := self._before.get(id(value))) and before.digest != digest:
            _AS_GIVEN[state] = before.digest
            weakref.finalize(value, _AS_GIVEN.pop, state, None)
        return _AS_GIVEN.get(state)

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple):
            yield type(value).__name__
            yield from value
        elif type(value) in (set, frozenset):
            yield b"".join(sorted(map(self._of, value)))
        elif type(value) in (dict, MappingProxyType):
            yield b"".join(sorted(self._of(key) + self._of(entry) for key, entry in list(value.items())))
        elif isinstance(value, torch.Tensor):
            yield from arrays.tensor_parts(value)
        elif isinstance(value, np.ndarray | np.generic) or _is_a(value, "h5py.Dataset", "zarr.Array"):
            yield from arrays.array_parts(value)
        elif isinstance(value, type):
            yield from code.class_parts(value)
        elif isinstance(value, FunctionType):
            yield from code.function_parts(value)
        else:
            yield from _instance_parts(value)


def _instance_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, nn.Module):
        yield from _module_parts(getattr(value, "_orig_mod", value))  # compiling changes nothing
    elif _is_a(value, "pandas.DataFrame", "pandas.Series"):
        yield from arrays.frame_parts(value)
    elif _is_a(value, "xarray.Dataset", "xarray.DataArray"):
        yield from arrays.xarray_parts(value)
    elif _is_a(value, "datasets.Dataset"):
        yield from arrays.table_parts(value)
    elif _is_a(value, "h5py.Group", "zarr.Group"):
        yield {name: value[name] for name in value}
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, MethodType):
        yield value.__func__, value.__self__
    elif isinstance(value, property):
        yield value.fget, value.fset
    elif isinstance(value, cached_property):
        yield value.func
    elif callable(getattr(type(value), "cache_info", None)) or isinstance(value, staticmethod | classmethod):
        yield value.__wrapped__
    elif isinstance(value, weakref.ref):
        yield value()
    elif not (isinstance(value, TOOLS) or _is_a(value, *FOREIGN_TOOLS)):
        yield from _pickled_parts(value)


def _module_parts(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, torch.jit.ScriptModule):
        yield (
            [getattr(part, "code", None) for part in module.modules()],
            dict(module.state_dict(keep_vars=True)),
        )
        return
    yield type(module), list(module._modules.items())
    yield [list(getattr(module, hooks).values()) for hooks in HOOKS]  # their keys are a running count
    yield {
        name: value for name, value in vars(module).items() if name not in MODULE_STATE and value is not None
    }


def _pickled_parts(value: Any) -> Iterator[Any]:
    """What `pickle` would store."""
    reduce = copyreg.dispatch_table.get(type(value))
    recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        yield getattr(value, "__module__", None), recipe
        return
    yield type(value), recipe[:3]
    yield from (list(items) for items in recipe[3:5] if items is not None)


def _has_state(value: Any) -> bool:
    """Whether using it may change it, which is not so of data."""
    package = type(value).__module__.partition(".")[0]
    is_data = isinstance(value, torch.Tensor) or package in ("numpy", "pandas", "xarray")
    return not is_data and type(value).__weakrefoffset__ != 0


def _is_a(value: Any, *names: str) -> bool:
    """Without importing a library that nobody uses."""
    places = (name.rpartition(".") for name in names)
    return any(isinstance(value, getattr(sys.modules.get(module), kind, ())) for module, _, kind in places)
