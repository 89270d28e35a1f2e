"""A user's own code, named as `package.module.Class` or `file.py:Class`."""

import hashlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from tdtrain.config.keys import TARGET, is_placeholder
from tdtrain.errors import UsageError, require_choice, suggestion

PARTS = ("tdtrain.models.", "tdtrain.mixers.", "tdtrain.compose.", "tdtrain.tasks.")


class FileTarget(NamedTuple):
    file: Path
    name: str
    """Empty if the file defines just one class of the kind wanted."""

    @classmethod
    def parse(cls, spec: Any) -> "FileTarget | None":
        if not isinstance(spec, str):
            return None
        file, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
        return cls(Path(file).expanduser(), name) if file.endswith(".py") else None

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.name else str(self.file)

    def source(self) -> bytes:
        if not self.file.is_file():
            raise UsageError(f"There is no file {self.file}. Name your own part as path/to/file.py:Class.")
        return self.file.read_bytes()

    def stored(self) -> "FileTarget":
        """Where a run folder keeps it. The digest holds files of one name apart."""
        return FileTarget(Path("code", f"{self.file.stem}_{self._digest()}.py"), self.name)

    def load(self, *bases: type) -> Any:
        """Run the file, and return what is named, or else its one subclass of the first base that has any."""
        module = self._module()
        own = {
            name: member
            for name, member in vars(module).items()
            if getattr(member, "__module__", None) == module.__name__
        }
        if self.name:
            if not hasattr(module, self.name):
                require_choice(f"name in {self.file}", self.name, own)
            return getattr(module, self.name)
        classes = {name: member for name, member in own.items() if inspect.isclass(member)}
        kinds = (
            [name for name, member in classes.items() if issubclass(member, base)]
            for base in (*bases, object)
        )
        if len(found := next(filter(None, kinds), [])) != 1:
            raise UsageError(
                f"Name one class, as {self.file}:Class. The file has: {', '.join(found) or 'none'}."
            )
        return classes[found[0]]

    def _digest(self) -> str:
        return hashlib.blake2b(self.source(), digest_size=4).hexdigest()

    def _module(self) -> ModuleType:
        name = f"tdtrain_user_{self._digest()}"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, self.file)
            assert spec is not None
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            try:
                exec(compile(self.source(), self.file, "exec"), vars(module))  # leaves no __pycache__ behind
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def is_target(spec: Any) -> bool:
    """Whether it names code or is an object, rather than naming a built-in."""
    return not isinstance(spec, str) or "." in spec


def locate(target: Any, *bases: type) -> Any:
    """What a target names. An object stands for itself."""
    if not isinstance(target, str):
        return target
    if is_placeholder(target):
        raise UsageError(f"The run was given {target} as an object in Python. Give it again.")
    if file := FileTarget.parse(target):
        return file.load(*bases)
    try:
        return resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot import {target}: {error}. It is looked for on Python's import path (PYTHONPATH)."
        ) from error


def import_path(value: Any) -> Any:
    """A class or function by its name, if another process could import that. Otherwise the object itself."""
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if not (inspect.isclass(value) or inspect.isfunction(value)) or module.startswith(
        ("__", "tdtrain_user_")
    ):
        return value
    return f"{module}.{name}" if getattr(sys.modules.get(module), name, None) is value else value


def instantiate(value: Any, key: str, **offered: Any) -> Any:
    """Build each `_target_` in a value. The outermost also gets those of `offered` that it takes.

    Hydra's `instantiate` would resolve `${oc.env:...}` in a stored config, and turn objects into configs.
    """
    if type(value) is list:
        return [instantiate(entry, key) for entry in value] if targets_in(value) else value
    if type(value) is not dict:
        return value
    options = {name: instantiate(option, f"{key}.{name}") for name, option in value.items() if name != TARGET}
    if TARGET not in value:
        return options
    factory = locate(value[TARGET])
    arguments, is_partial = options.pop("_args_", ()), options.pop("_partial_", False)
    options = {name: option for name, option in options.items() if name not in ("_convert_", "_recursive_")}
    if not (inspect.isclass(factory) or inspect.isroutine(factory) or isinstance(factory, partial)):
        require_keys(key, options, ())
        return factory  # built already
    build = bound(factory, options, key, **offered)
    if is_partial or (key.startswith(("loss", "metrics.")) and _takes_tensors(build)):
        return partial(build, *arguments)
    require_arguments(build, key, *arguments)
    return build(*arguments)


def bound(factory: Callable[..., Any], options: Mapping[str, Any], key: str, **offered: Any) -> partial[Any]:
    """`factory` with `options`, all of which it must take, and with those of `offered` that it takes."""
    if not callable(factory):
        raise UsageError(f"{key}.{TARGET} must name a class or a function, not {factory!r}.")
    parameters = parameters_of(factory)
    if parameters and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        require_keys(key, options, parameters)
    return partial(
        factory, **{name: option for name, option in offered.items() if name in parameters} | dict(options)
    )


def parameters_of(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # written in C
        return {}


def require_keys(section: str, given: Any, known: Any) -> None:
    for key in sorted(set(given) - set(known)):
        raise UsageError(f"There is no key {section}.{key}.{suggestion(key, known)}")


def require_arguments(build: partial[Any], key: str, *arguments: Any) -> None:
    try:
        if parameters_of(build):
            inspect.signature(build).bind(*arguments)
    except TypeError as error:
        raise UsageError(f"{key} cannot be built: {error}. Give it as {key}.NAME=VALUE.") from None


def targets_in(value: Any) -> list[Any]:
    """Each `_target_`, however deep."""
    return list(_targets(value))


def require_trust(targets: Any, trust_code: bool) -> None:
    """Refuse stored targets that would run anything but tdtrain's own parts, unless the caller agrees."""
    for target in () if trust_code else targets:
        if not _is_own_part(target):
            raise UsageError(
                f"This run uses its author's own code, {target}, and loading it would run that.\n"
                "Read it, and if you trust it, add trust_code=true (in Python, trust_code=True)."
            )


def _targets(value: Any) -> Iterator[Any]:
    if type(value) is dict and TARGET in value:
        yield value[TARGET]
    for entry in value.values() if type(value) is dict else value if type(value) is list else ():
        yield from _targets(entry)


def _takes_tensors(build: partial[Any]) -> bool:
    """Whether it is itself a loss or a metric, as opposed to making one."""
    required = [
        parameter for parameter in parameters_of(build).values() if parameter.default is parameter.empty
    ]
    return not inspect.isclass(build.func) and any(
        parameter.kind is not parameter.VAR_KEYWORD for parameter in required
    )


def _is_own_part(target: Any) -> bool:
    """A name may begin with tdtrain and still reach a function that writes files, or another package."""
    from torch import nn

    from tdtrain.data.task import Task

    if not (isinstance(target, str) and re.fullmatch(r"tdtrain(\.[A-Za-z]\w*)+", target)) or FileTarget.parse(
        target
    ):
        return False
    found = locate(target)
    return (
        inspect.isclass(found) and issubclass(found, nn.Module | Task) and found.__module__.startswith(PARTS)
    )
