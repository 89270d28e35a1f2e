"""Checking a task's arguments, against their annotations and against a trained run."""

import inspect
import reprlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from tdtrain.data import SyntheticTask
from tdtrain.errors import UsageError, require_choice

Constructor = TypeVar("Constructor", bound=Callable[..., None])
RULES = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


def checked(constructor: Constructor) -> Constructor:
    """Make a wrong argument a `UsageError` that names its key. `**options` are those of `SyntheticTask`."""
    positional = list(inspect.signature(constructor).parameters)[1:]

    @wraps(constructor)
    def construct(self: Any, *args: Any, **options: Any) -> None:
        types = _types(constructor)
        in_order = [_value(key, value, types) for key, value in zip(positional, args, strict=False)]
        by_name = {key: _value(key, value, types) for key, value in options.items()}
        constructor(self, *in_order, *args[len(in_order) :], **by_name)

    return cast(Constructor, construct)


def require_as_trained(options: dict[str, Any], trained: dict[str, Any]) -> None:
    """Refuse keys that the weights depend on, if they are given another value than in training."""
    for key, value in trained.items():
        given = list(options[key]) if isinstance(options.get(key), tuple) else options.get(key)
        if given is not None and given != value:
            raise UsageError(f"task.{key}={given} cannot change after training. The run has {value}.")


@cache
def _types(constructor: Callable[..., None]) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(constructor, include_extras=True)
    if "options" in hints:
        hints = get_type_hints(SyntheticTask.__init__, include_extras=True) | hints
    keys = (key for key in hints if key not in ("options", "return") and not key.startswith("_"))
    return {key: TypeAdapter(hints[key], config=RULES) for key in keys}


def _value(key: str, value: Any, types: dict[str, TypeAdapter[Any]]) -> Any:
    if key.startswith("_"):
        return value
    require_choice("task key", key, types)
    try:
        return types[key].validate_python(value)
    except ValidationError as error:
        problems = dict.fromkeys(problem["msg"].removeprefix("Input ") for problem in error.errors())
        raise UsageError(f"task.{key}={reprlib.repr(value)}: {', or '.join(problems)}.") from None
