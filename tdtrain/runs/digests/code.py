"""What a class or a function does, apart from where it is written and from its comments."""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

COLLECTING = ("append", "extend", "add")


def is_library(module: str) -> bool:
    """Installed code is known by its name, so that a run goes on after an upgrade."""
    package = module.partition(".")[0]
    if package == "tdtrain" or package in sys.stdlib_module_names:
        return True
    found = sys.modules.get(package) if package != "__main__" else None
    location = getattr(found, "__file__", None) or next(iter(getattr(found, "__path__", ())), "")
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(location).parts)


def class_parts(kind: type) -> Iterator[Any]:
    if is_library(kind.__module__):
        yield kind.__module__.partition(".")[0], kind.__qualname__
        return
    yield kind.__name__, kind.__bases__
    yield {name: member for name, member in vars(kind).items() if not _is_bookkeeping(name, member)}


def function_parts(function: FunctionType) -> Iterator[Any]:
    code, module = function.__code__, function.__globals__.get("__name__", "")
    if is_library(module):
        yield module.partition(".")[0], code.co_qualname
        if hasattr(function, "__wrapped__"):  # a decorator's own state is left out
            yield function.__wrapped__
        elif "<locals>" in code.co_qualname:
            yield _closure(function)
        return
    yield _instructions(code), function.__defaults__, function.__kwdefaults__, vars(function)
    read = _read(code, "LOAD_GLOBAL", function.__globals__) | _read(code, "LOAD_DEREF", _closure(function))
    attributes = {name for inner in _nested(code) for name in inner.co_names}
    yield {name: _opened(value, attributes) for name, value in read.items()}


def _is_bookkeeping(name: str, member: Any) -> bool:
    return name == "_abc_impl" or (name.startswith("__") and not inspect.isfunction(member))


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _opened(value: Any, attributes: set[str]) -> Any:
    """Of a module of the user's, those members that the code may name."""
    if not isinstance(value, ModuleType) or is_library(value.__name__):
        return value
    members = {name: member for name, member in vars(value).items() if name in attributes}
    return {name: _opened(member, attributes - {name}) for name, member in members.items()}


@cache
def _instructions(code: CodeType) -> tuple[Any, ...]:
    """With constants by value, since a docstring shifts their numbers."""

    def argument(step: dis.Instruction) -> Any:
        if isinstance(step.argval, CodeType):
            return _instructions(step.argval)
        return code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval

    steps = [(step.opname, argument(step)) for step in dis.get_instructions(code) if step.opname != "NOP"]
    return code.co_varnames, code.co_argcount, *itertools.chain(*steps)


def _read(code: CodeType, load: str, scope: dict[str, Any]) -> dict[str, Any]:
    """The variables that the code loads from `scope`, but for collections that it only adds to."""
    pairs = (pair for inner in _nested(code) for pair in itertools.pairwise(dis.get_instructions(inner)))
    return {
        step.argval: scope[step.argval]
        for step, then in pairs
        if step.opname == load and step.argval in scope
        if not (isinstance(scope[step.argval], list | set) and then.argval in COLLECTING)
    }


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
