"""The keys that all tasks of samples have."""

from dataclasses import dataclass
from typing import Any

from .splitting import Shares


@dataclass(frozen=True, kw_only=True)
class SampleKeys:
    shuffle: bool = False
    groups: Any = None
    allow_copies: bool = False


@dataclass(frozen=True, kw_only=True)
class SplitKeys(SampleKeys):
    """Of a task that cuts its splits from one set of samples."""

    split: Shares = (0.8, 0.1, 0.1)
    seed: int = 0
