"""How an operation picks its route."""

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
Device = Literal["cpu", "gpu", "any"]


class Route(NamedTuple):
    run: Callable[..., Any]
    """Takes the operation's arguments, and returns None to decline them."""
    device: Device
    dtypes: tuple[torch.dtype, ...]
    """Empty for all."""


class Operation(Generic[Arguments, Result]):
    """Decorates a function in plain PyTorch, the `twin`, which defines the result.

    A call goes to the first route that is for its first argument's device and dtype and does not decline,
    or else to the twin.
    """

    def __init__(self, twin: Callable[Arguments, Result]) -> None:
        self.twin = twin
        self.routes: list[Route] = []

    def route(self, device: Device, *dtypes: torch.dtype) -> Callable[[Function], Function]:
        def add(run: Function) -> Function:
            self.routes.append(Route(run, device, dtypes))
            return run

        return add

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        x: Any = arguments[0]
        here = "cpu" if x.is_cpu else "gpu"
        for run, device, dtypes in self.routes:
            applies = device in (here, "any") and (not dtypes or x.dtype in dtypes)
            if applies and (result := run(*arguments, **options)) is not None:
                return result
        return self.twin(*arguments, **options)
