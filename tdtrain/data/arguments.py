"""A task's keys, checked against the annotations of its constructor."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from functools import cache
from types import GenericAlias
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from tdtrain.errors import UsageError, suggestion

RULES = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


def checked_keys(factory: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, each converted to the type that `factory` takes, or a `UsageError` that names the key."""
    types, checked = key_types(factory), {}
    for key, value in given.items():
        if key not in types:
            raise UsageError(f"There is no key task.{key}.{suggestion(key, types)}")
        try:
            (checked[key],) = _adapter(factory, key).validate_python((value,))
        except ValidationError as error:
            problems = dict.fromkeys(problem["msg"].removeprefix("Input ") for problem in error.errors())
            raise UsageError(f"task.{key}={reprlib.repr(value)}: {', or '.join(problems)}.") from None
    return checked


@cache
def key_types(factory: Callable[..., Any]) -> dict[str, Any]:
    """Of a function or a class, and of its parents for as long as each hands on `**options`."""
    constructors = [factory]
    if inspect.isclass(factory):
        constructors = [vars(kind)["__init__"] for kind in factory.mro()[:-1] if "__init__" in vars(kind)]
    types: dict[str, Any] = {}
    for constructor in constructors:
        hints = get_type_hints(constructor, include_extras=True)
        parameters = inspect.signature(constructor).parameters.values()
        for key in parameters:
            if key.name != "self" and key.kind not in (key.VAR_KEYWORD, key.VAR_POSITIONAL):
                types.setdefault(key.name, hints.get(key.name, Any))
        if not any(key.kind is key.VAR_KEYWORD for key in parameters):
            break
    return types


@cache
def _adapter(factory: Callable[..., Any], key: str) -> TypeAdapter[Any]:
    """For a tuple of one value, since pydantic takes no rules for a dataclass or a model by itself."""
    return TypeAdapter(GenericAlias(tuple, key_types(factory)[key]), config=RULES)  # type: ignore[arg-type]
