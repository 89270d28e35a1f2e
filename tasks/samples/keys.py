"""The keys that all tasks of samples have."""

from dataclasses import dataclass
from typing import Any

from ..values import Missing, NotMissing, ValueRules
from .splitting import Shares


@dataclass(frozen=True, kw_only=True)
class SampleKeys:
    shuffle: bool = False
    groups: Any = None
    allow_copies: bool = False
    missing: Missing = None
    not_missing: NotMissing = ()
    mask_and_scale: bool = True

    @property
    def rules(self) -> ValueRules:
        return ValueRules(self.missing, self.not_missing, self.mask_and_scale)


@dataclass(frozen=True, kw_only=True)
class SplitKeys(SampleKeys):
    """Of a task that cuts its splits from one set of samples."""

    split: Shares = (0.8, 0.1, 0.1)
    seed: int = 0
