"""Checking a task's arguments, against their annotations and against a trained run."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from tdtrain.data.arguments import checked_keys
from tdtrain.errors import UsageError

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def checked(constructor: Constructor) -> Constructor:
    """Make a wrong argument a `UsageError` that names its key."""
    positional = list(inspect.signature(constructor).parameters)[1:]

    @wraps(constructor)
    def construct(self: Any, *args: Any, **options: Any) -> None:
        kind = next(kind for kind in type(self).mro() if vars(kind).get("__init__") is construct)
        in_order = checked_keys(kind, dict(zip(positional, args, strict=False))).values()
        constructor(self, *in_order, *args[len(in_order) :], **checked_keys(kind, options))

    return cast(Constructor, construct)


def require_as_trained(options: dict[str, Any], trained: dict[str, Any]) -> None:
    """Refuse keys that the weights depend on, if they are given another value than in training."""
    for key, value in trained.items():
        given = list(options[key]) if isinstance(options.get(key), tuple) else options.get(key)
        is_same = set(given) == set(value) if key == "periodic" and given else given == value
        if not is_same and given not in (None, "auto", []):
            raise UsageError(f"task.{key}={given} cannot change after training. The run has {value}.")
