"""Mamba-2's selective scan along lines that lie end to end."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.fla import FLA_DTYPES, scan_by_fla, suits_fla
from tdtrain.ops.kernel import twice_differentiable
from tdtrain.ops.ragged import LONG_LINE, PaddedLines, Ragged, sample_lines
from tdtrain.ops.routes import Operation
from tdtrain.ops.scan import CHUNK, decay, decays, sample_inputs
from tdtrain.ops.trial import Sample, sample

NO_LINE = -1


@Operation
def scan_ragged(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor, ragged: Ragged
) -> Tensor:
    """`selective_scan` with N slots for `(M, L)`, and a fresh state for each line. Spare slots give 0.

    Chunks ignore the ends of lines, and masks keep the lines apart. So the inputs must be finite.
    """
    line = _chunked(ragged.line, NO_LINE)  # (chunks, Q)
    x, dt = _chunked(x).movedim(1, 3).contiguous(), _chunked(dt).movedim(1, 3)  # (chunks, G, H, Q[, P])
    b, c = (_chunked(part).movedim(1, 2).unsqueeze(2) for part in (b, c))  # (chunks, G, 1, Q, N)
    b, line = b * dt.unsqueeze(-1), line[:, None, None]
    seen, log_decay = _within_lines(line, dt * a.unsqueeze(-1))

    skips = torch.diag_embed(skip.unsqueeze(-1).expand(dt.shape[1:]))
    scores = torch.addcmul(skips, torch.where(seen, c @ b.to(x.dtype).mT, 0), decays(log_decay))
    total, last = log_decay[..., -1:], line[..., -1:]
    weights = torch.where(line == last, decay(total - log_decay), 0)
    added = (b * weights.unsqueeze(-1)).to(x.dtype).mT @ x  # (chunks, G, H, N, P), by each chunk's last line
    states = _decayed_cumsum(added.flatten(-2).flatten(1, 2), total.flatten(1), last.flatten(), ragged.most)
    reading = c * _carried_share(line, log_decay).unsqueeze(-1)
    y = scores.to(x.dtype) @ x + reading.to(x.dtype) @ _previous(states).view(added.shape)
    return ragged.without_spare(y.movedim(3, 1).flatten(0, 1).index_select(0, ragged.slots()))


def _decayed_cumsum(values: Tensor, log_decay: Tensor, line: Tensor, longest: int) -> Tensor:
    """`total = exp(log_decay) total + value` within lines, for `(chunks, H, F)` and `(chunks, H)`.

    They come from chunks of lines of at most `longest` entries. `line` is the last of each chunk.
    """
    if longest <= CHUNK:  # no line is the last of two chunks
        return values
    entries = torch.arange(values.shape[0], device=values.device)
    line = _chunked(line, NO_LINE).unsqueeze(1)
    seen, log_decay = _within_lines(line, _chunked(log_decay).transpose(1, 2))
    totals = torch.where(seen, decays(log_decay), 0).to(values.dtype) @ _chunked(values).transpose(1, 2)
    ends = _decayed_cumsum(totals[..., -1, :], log_decay[..., -1], line[:, 0, -1], -(-longest // CHUNK))
    share = _carried_share(line, log_decay).to(values.dtype)
    totals = torch.addcmul(totals, share.unsqueeze(-1), _previous(ends).unsqueeze(-2))
    return totals.transpose(1, 2).flatten(0, 1).index_select(0, entries)


def _within_lines(line: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Which entries of a chunk each entry follows in its line, `(…, Q, Q)`, and the sum of their `steps`.

    A difference of running sums would let one line change the rounding of the next.
    """
    seen = (line.unsqueeze(-1) == line.unsqueeze(-2)).tril()
    return seen, torch.where(seen, steps.unsqueeze(-2), 0).sum(-1)


def _carried_share(line: Tensor, log_decay: Tensor) -> Tensor:
    """What is left at each entry of the state that the chunk before ended with."""
    return torch.where(line == _previous(line[..., -1:]), decay(log_decay), 0)


def _previous(per_chunk: Tensor) -> Tensor:
    return F.pad(per_chunk, (0, 0) * (per_chunk.ndim - 1) + (1, 0))[:-1]


def _chunked(x: Tensor, fill: int = 0) -> Tensor:
    """`(N, ...)` to `(chunks, Q, ...)`."""
    # A compiler would tell one chunk from several, and a last chunk that is full from one that is not.
    chunks = x.shape[0] // CHUNK + 2 if torch.compiler.is_compiling() else -(-x.shape[0] // CHUNK)
    padding = (0, 0) * (x.ndim - 1) + (0, chunks * CHUNK - x.shape[0])
    return F.pad(x, padding, value=fill).unflatten(0, (chunks, CHUNK))


@scan_ragged.checked_for_each_width
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    ragged = sample_lines(170, 0, 3, 61)
    yield sample(*sample_inputs((len(ragged.line),), dtype, width), ragged)


def _suits_fla(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor, ragged: Ragged) -> bool:
    """With no buckets all lines are padded to the longest, which only long ones are worth."""
    if not ragged.buckets:
        return ragged.most > LONG_LINE and suits_fla(x, ragged.most)
    return suits_fla(x, x.shape[0] // sum(lines for lines, _ in ragged.buckets))


@scan_ragged.route("gpu", *FLA_DTYPES, name="fla", when=_suits_fla)
def _fla(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor, ragged: Ragged) -> Tensor:
    """As rows. The library's own table of lines changes size with the mask, and waits for the device."""
    padded = PaddedLines(ragged)
    blocks = zip(*map(padded.rows, (x, dt, b, c)), strict=True)
    y = padded.joined([scan_by_fla(x, dt, a, b, c, skip) for x, dt, b, c in blocks])
    return twice_differentiable(y, partial(scan_ragged.twin, ragged=ragged), x, dt, a, b, c, skip)
