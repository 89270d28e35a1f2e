"""What a built-in mixer is told about its rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.lattice.limits import require_number
from tdtrain.mixers.encodings import Encoding
from tdtrain.ops import Linear, Ragged


class Rows(NamedTuple):
    """Facts about the rows `(M, L, D)` of one mixer call."""

    causal: bool = False
    """Information may only flow forward."""
    mask: Tensor | None = None
    """`(M, L)`, false at padding and gaps, where the input is 0 and the output is discarded."""
    coords: Tensor | None = None
    """`(M or 1, L, axes)`: where each token lies on the swept axes. Built-in mixers get it only at need."""
    step_size: int = 1
    """Above 1, `coords[..., 0]` is a time step of at most this many tokens, which may all see each other."""
    encoding: Encoding | None = None
    spacing: float = 1.0
    """The distance between neighbours, in cells of the grid that the model was trained on."""
    lines: Tensor | None = None
    """`(M, L)`, for `Attention` alone: short lines share a row, and a token sees those with its number."""
    periodic: bool = False
    """The row is a ring, whose last place comes before its first. Only for a mixer that `keeps_gaps`."""
    ragged: Ragged | None = None
    """Only for a mixer that `takes_ragged`: there is one row, in which these lines lie end to end.

    If it also `keeps_gaps`, absent cells are left out all the same, and `coords` ascend along each line.
    """


class Mixer(nn.Module):
    """A mixer that takes `Rows`, so that it can be padded, and be causal on one axis and two-way on another.

    Any plain `(M, L, D) -> (M, L, D)` module is a mixer too; it is given unpadded rows.
    """

    keeps_gaps = False
    """Along an axis, absent cells stay in place as zeros, rather than being skipped."""
    attends = False
    """Reads `coords`, `step_size` and `encoding`, and is otherwise blind to order."""
    takes_ragged = False
    """Reads `ragged`. A subclass must say so again, since it may mix across the lines of a row."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.takes_ragged = vars(cls).get("takes_ragged", False)

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        raise NotImplementedError

    def state_space_parameters(self) -> Iterator[nn.Parameter]:
        """Parameters of the dynamics, which get their own learning rate and no weight decay."""
        return iter(())


class TwoScans(Mixer):
    """Two half-width causal scans. In space the second runs backward; along time both run forward.

    So two directions cost the same as one, and no layer has a parameter that it does not use.
    """

    def __init__(self, make_scan: Callable[[], nn.Module], scan_width: int, d_model: int) -> None:
        super().__init__()
        self.first, self.second = make_scan(), make_scan()
        self.out = Linear(2 * scan_width, d_model)

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        return self.out(self.scan_both_ways(x, rows))

    def scan_both_ways(self, x: Tensor, rows: Rows) -> Tensor:
        """The two scans' outputs side by side, `(M, L, 2·scan_width)`."""
        if rows.causal:
            return torch.cat([*self.scan(x, x, rows.spacing)], -1)
        reverse = _reversal(rows.mask)
        first, second = self.scan(x, reverse(x), rows.spacing)
        return torch.cat([first, reverse(second)], -1)

    def scan(self, first: Tensor, second: Tensor, spacing: float) -> Sequence[Tensor]:
        """Run each scan forward over its own input."""
        raise NotImplementedError


def check_expand(expand: float) -> None:
    require_number("expand", expand)
    if expand == 0:
        raise UsageError("expand must be above 0.")


def _reversal(mask: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A function that reverses each row's tokens, and leaves its padding at the end."""
    if mask is None:
        return lambda x: x.flip(1)
    m, length = mask.shape
    source = (mask.sum(1, keepdim=True) - torch.arange(1, length + 1, device=mask.device)) % length
    source = source + torch.arange(0, m * length, length, device=mask.device).unsqueeze(1)
    return lambda x: x.flatten(0, 1).index_select(0, source.flatten()).view(m, length, -1)


def trained_stride(spacing: float) -> int:
    """On a finer grid, how many cells apart are the neighbours that a mixer was trained on."""
    return max(round(1 / spacing), 1)
