"""One sample, in whatever form a Dataset gives it, as tensors by name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tdtrain.errors import UsageError

from ..samples.catalog import digest
from ..values import ValueRules, as_array, needs_double
from .pictures import is_picture, picture_values

Fields = dict[str, Tensor]
"""`x`, `y`, perhaps `present` and `GROUP`, and the further inputs."""

OWN = ("x", "y", "present")
GROUP, STAND_IN = "task.groups", "no target"
AS_STORED = ValueRules(mask_and_scale=False)


class Entries(NamedTuple):
    """Which entries the samples have, and what each becomes."""

    columns: dict[str, str]
    """The name in a dict of `x`, of `y`, which may be `STAND_IN`, and perhaps of `GROUP`."""
    shapes: dict[str, list[int]]
    rules: ValueRules
    narrowed: Sequence[str] = ()
    """Python's own floats become torch's, unless that would blur them."""
    has_whole_targets: bool = False
    """Whether `y` is given as integers or booleans, even if missing ones make floats of it."""

    @classmethod
    def of(cls, samples: Sequence[Any], columns: dict[str, str], rules: ValueRules, where: str) -> "Entries":
        """From the first few samples. A further entry is an input if it is numbers of one shape in all."""
        named = [_by_name(sample, columns, where) for sample in samples]
        shapes, narrowed = dict[str, list[int]](), []
        for name, first in named[0].items():
            if is_picture(first) and name not in OWN:
                continue
            arrays = [_numbers(name, sample.get(name), rules, where) for sample in named]
            found = [list(array.shape) for array in arrays if array is not None]
            if name in OWN:
                shapes[name] = max(found, default=[]) if is_picture(first) else [*found, []][0]
            elif found[:1] * len(named) == found != []:
                shapes[name] = found[0]
            if isinstance(first, float | list | tuple) and [shapes.get(name)] * len(named) == found:
                values = np.concatenate([np.ravel(array) for array in arrays])[:, None]  # type: ignore[arg-type]
                if values.dtype.kind == "f" and not needs_double(values):
                    narrowed.append(name)
        targets = (_numbers("y", sample.get("y"), AS_STORED, where) for sample in named)
        return cls(
            columns, shapes, rules, narrowed, all(y is not None and y.dtype.kind != "f" for y in targets)
        )

    @property
    def inputs(self) -> dict[str, list[int]]:
        return {name: shape for name, shape in self.shapes.items() if name not in (*OWN, GROUP)}

    @property
    def n_values(self) -> int:
        return max(sum(map(math.prod, self.shapes.values())), 1)

    def tensors(self, sample: Any, where: str) -> Fields:
        """Copies, since a Dataset may fill the same buffer again."""
        entries, fields = _by_name(sample, self.columns, where), Fields()
        if "present" in entries and "present" not in self.shapes:
            raise UsageError(f"{where} has present, and the samples that the run was built on have none.")
        for name, shape in self.shapes.items():
            if (array := _numbers(name, value := entries.get(name), self.rules, where, shape)) is None:
                raise UsageError(
                    f"{where} has a {type(value).__name__} for {self.columns.get(name, name)}, which is no "
                    "array of numbers. Give an array, a picture or a number, and a class as its index."
                )
            if list(array.shape) != shape:
                raise UsageError(
                    f"{where} has {self.columns.get(name, name)} of shape {list(array.shape)}, and the run "
                    f"takes {shape}. Pad all samples to one shape, and mark the padding false in present."
                )
            field = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
            fields[name] = field.to(torch.get_default_dtype()) if name in self.narrowed else field
        return fields


def stacked(samples: Sequence[Fields]) -> Fields:
    return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}


def has_targets(sample: Any, x: str, groups: str | None) -> bool:
    """Whether it has any entry that may be one."""
    if isinstance(sample, Mapping):
        return bool(sample.keys() - {x, "present", groups})
    return not _is_input(sample) and not (isinstance(sample, tuple | list) and len(sample) == 1)


def _is_input(sample: Any) -> bool:
    return isinstance(sample, Tensor | np.ndarray | Image.Image)


def _by_name(sample: Any, columns: dict[str, str], where: str) -> dict[str, Any]:
    if columns.get("y") == STAND_IN:
        if not isinstance(sample, Mapping):
            parts = [sample] if _is_input(sample) or not isinstance(sample, tuple | list) else sample
            sample = dict(zip((columns["x"], "y", "present"), parts, strict=False))
        sample = {**sample, STAND_IN: 0.0}
    if not isinstance(sample, Mapping):
        if not isinstance(sample, tuple | list) or len(sample) not in (2, 3):
            raise UsageError(
                f"{where} is a {type(sample).__name__}, and not (x, y), (x, y, present) or a dict."
            )
        sample = dict(zip(OWN, sample, strict=False))
    for name, column in columns.items():
        if column not in sample:
            key = name if name == GROUP else f"task.{name}"
            raise UsageError(f"{where} has no {column!r}. It has: {', '.join(map(str, sample))}. Set {key}.")
    others = {name: value for name, value in sample.items() if name not in (*columns.values(), "x", "y")}
    return others | {name: sample[column] for name, column in columns.items()}


def _numbers(
    name: str, value: Any, rules: ValueRules, where: str, shape: Sequence[int] = ()
) -> np.ndarray | None:
    """None for text, and for anything else that is no array of numbers."""
    if name == GROUP:
        return np.array(digest(str(value).encode()))
    what, rules = f"{where} has {name}, which", rules if name in ("x", "y") else rules._replace(missing=None)
    if is_picture(value):
        return picture_values(value, rules, where, shape, is_input=name == "x")
    try:
        array = as_array(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    if array.dtype.kind not in ("biufc" if name in OWN else "biuf"):
        return None
    array = np.ma.filled(array, False) if name == "present" else array
    return rules.numbers(array, what, getattr(value, "attrs", {}))
