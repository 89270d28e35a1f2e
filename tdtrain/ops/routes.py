"""How an operation picks its route, and what it remembers of each."""

import os
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar

import torch

from tdtrain.errors import note
from tdtrain.ops.gate import has_values, is_transformed, run_while_tracing
from tdtrain.ops.trial import NoSampleTaken, Samples, Setting, compare, takes_a_sample

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
Device = Literal["cpu", "gpu", "any"]

SWITCH = "TDTRAIN_ROUTES_OFF"
TWIN = "twin"
OPERATIONS: dict[str, "Operation[..., Any]"] = {}
"""Those that have samples, by name."""


class Route(NamedTuple):
    run: Callable[..., Any]
    """Takes the operation's arguments, and returns None to decline them."""
    device: Device
    dtypes: tuple[torch.dtype, ...]
    """Empty for all."""
    name: str = "unnamed"
    when: Callable[..., bool] | None = None
    """Declines before the check, which spares a route that is slow to start."""

    def serves(self, on_cpu: bool, dtype: torch.dtype) -> bool:
        return self.device in ("cpu" if on_cpu else "gpu", "any") and (
            not self.dtypes or dtype in self.dtypes
        )


class Operation(Generic[Arguments, Result]):
    """Decorates a function in plain PyTorch, the `twin`, which defines the result.

    A call goes to the first route that is for its first argument's device and dtype, has agreed with the twin
    on the operation's samples there, and does not decline. Else it goes to the twin.
    """

    def __init__(self, twin: Callable[Arguments, Result]) -> None:
        self.twin, self.name = twin, twin.__name__
        self.routes: list[Route] = []
        self.samples: Samples | None = None
        self.by_width = False
        self.verdicts: dict[tuple[Callable[..., Any], Setting], bool | None] = {}
        """None for a route that has declined every sample, and every call so far."""
        self.faults: dict[str, str] = {}
        self.used: set[str] = set()

    def route(
        self, device: Device, *dtypes: torch.dtype, name: str = "", when: Callable[..., bool] | None = None
    ) -> Callable[[Function], Function]:
        def add(run: Function) -> Function:
            self.routes.append(Route(run, device, dtypes, name or run.__name__, when))
            return run

        return add

    def checked_on(self, samples: Samples) -> Samples:
        self.samples, OPERATIONS[self.name] = samples, self
        return samples

    def checked_for_each_width(self, samples: Samples) -> Samples:
        """A GPU has another kernel for each width of a head, which is the first argument's last axis."""
        self.by_width = True
        return self.checked_on(samples)

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if (result := self.by_route(*arguments, **options)) is not None:
            return result
        if self.samples and has_values(arguments[0]):
            _record_use(self.name, TWIN)
        return self.twin(*arguments, **options)

    def by_route(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result | None:
        """None if no route takes the call."""
        x: Any = arguments[0]
        on_cpu, dtype = x.is_cpu, x.dtype
        for number, route in enumerate(self.routes):
            if not route.serves(on_cpu, dtype) or (route.when and not route.when(*arguments, **options)):
                continue
            if self.samples and has_values(x):
                setting = x.device, dtype, int(x.shape[-1]) if self.by_width and not on_cpu else None
                result = self._guarded(number, setting, arguments, options)
            else:
                result = None if is_off(route.name) else route.run(*arguments, **options)
            if result is not None:
                return result
        return None

    def _guarded(
        self, number: int, setting: tuple[Any, Any, Any], arguments: Any, options: Any
    ) -> Result | None:
        route = self.routes[number]
        if (verdict := _verdict(self.name, number, *setting, False)) is False:
            return None
        try:
            result = route.run(*arguments, **options)
        except (RuntimeError, AssertionError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            with torch.no_grad():
                self.twin(*arguments, **options)  # if the arguments are at fault, this raises
            self.retire(route, Setting(*setting), error)
            return None
        if result is None or not (verdict or _verdict(self.name, number, *setting, True)):
            return None
        _record_use(self.name, route.name)
        return result

    def check(self, route: Route, setting: Setting, needed: bool = False) -> bool | None:
        """Compare `route` with the twin now. If it is `needed`, to decline every sample is a fault."""
        assert self.samples is not None
        key = route.run, setting
        self.verdicts[key] = False  # also while it is on trial, in case it calls its own operation
        try:
            compare(route.run, self.twin, self.samples, setting)
            self.verdicts[key] = True
        except Exception as error:
            if isinstance(error, NoSampleTaken) and not needed:
                self.verdicts[key] = None
            else:
                self.retire(route, setting, error)
        return self.verdicts[key]

    def survey(self, setting: Setting) -> dict[str, bool]:
        """Check each route that would take a sample in `setting`: whether it passed, by its name."""
        verdicts = {}
        for route in self.routes:
            if route.serves(setting.device.type == "cpu", setting.dtype) and not is_off(route.name):
                assert self.samples is not None
                is_open = route.when is None or takes_a_sample(route.when, self.samples, setting)
                if is_open and (verdict := self.check(route, setting)) is not None:
                    verdicts[route.name] = verdict
        return verdicts

    def retire(self, route: Route, setting: Setting, error: Exception) -> None:
        self.verdicts[route.run, setting] = False
        if route.name not in self.faults:
            fault = f"on {setting}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            self.faults[route.name] = fault
            note(f"{self.name} goes without its route {route.name}, and may be slower. It failed {fault}")


@run_while_tracing
def _verdict(name: str, number: int, device: Any, dtype: Any, width: int | None, needed: bool) -> bool | None:
    operation, setting = OPERATIONS[name], Setting(device, dtype, width)
    route = operation.routes[number]
    if (key := (route.run, setting)) in operation.verdicts and not needed:
        return operation.verdicts[key]
    if is_off(route.name) or is_transformed():  # a check cannot take gradients there
        return False
    return operation.check(route, setting, needed)


@run_while_tracing
def is_off(route: str) -> bool:
    return route in os.environ.get(SWITCH, "").split(",")


@run_while_tracing
def _record_use(name: str, route: str) -> bool:
    OPERATIONS[name].used.add(route)
    return True


def routes_in_use() -> dict[str, list[str]]:
    """For each operation, what has served its calls since `forget_use`."""
    return {name: sorted(operation.used) for name, operation in sorted(OPERATIONS.items()) if operation.used}


def failed_routes() -> dict[str, str]:
    return {
        f"{name}: {route}": fault
        for name, operation in sorted(OPERATIONS.items())
        for route, fault in operation.faults.items()
    }


def forget_use() -> None:
    for operation in OPERATIONS.values():
        operation.used.clear()
