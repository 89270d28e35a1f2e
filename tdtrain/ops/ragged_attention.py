"""Softmax attention within lines that lie end to end."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tdtrain.ops.attention import HEAD_MULTIPLE, MOST_ROWS, QUERY_BLOCK, attend
from tdtrain.ops.flex import MOST_FLEX_SLOTS, flex_on_lines
from tdtrain.ops.gate import has_ampere, suits_engines
from tdtrain.ops.kernel import twice_differentiable
from tdtrain.ops.ragged import LONG_LINE, PaddedLines, Ragged, sample_lines
from tdtrain.ops.routes import Operation
from tdtrain.ops.sight import Sight, summed_biases
from tdtrain.ops.trial import Sample, leaf, sample

HAS_VARLEN = torch.__version__ >= (2, 11)  # type: ignore[operator]  # 2.10 spells its arguments otherwise
HAS_TRITON = find_spec("triton") is not None
WIDEST_HEAD = 256  # that FlashAttention takes
SCRATCH_FOR_A_LINE = 128 * 4  # bytes that its backward pass takes for each channel, however short the line
MOST_SCRATCH = 2**31


@Operation
def attend_ragged(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, sight: Sight) -> Tensor:
    """On `(N, H, d)`, in memory that is linear in N. Spare slots give 0.

    Each bucket's lines are padded to rows. With no buckets, long lines are padded to the longest. For short
    ones, the slots are cut into bands as long as the longest, and each band looks into its two neighbours.
    """
    if ragged.buckets or ragged.most > LONG_LINE:
        padded = PaddedLines(ragged)
        blocks = zip(padded.slots, padded.is_own, *map(padded.rows, (q, k, v)), strict=True)
        most = None if ragged.buckets else ragged.most
        return padded.joined(
            [
                _Tiles(slots, slots, is_own, None, sight).attend(q, k, v, most)
                for slots, is_own, q, k, v in blocks
            ]
        )
    n, length = q.shape[0], ragged.places.shape[0]
    # With fewer, a compiler would tell one band from several, and a full last band from one that is not.
    first = torch.arange(n // length + 2, device=q.device).unsqueeze(1) * length
    queries = (first + ragged.places).clamp(max=n - 1)
    keys = first.clamp(max=n - 1) + torch.arange(-length, 2 * length, device=q.device)
    inside = keys.clamp(0, n - 1)
    (k, stain_of_k), (v, stain_of_v) = ragged.quarantined(k), ragged.quarantined(v)
    tiles = _Tiles(queries, inside, inside == keys, ragged.line, sight)
    mixed = tiles.attend(_picked(q, queries), _picked(k, inside), _picked(v, inside), ragged.most)
    return ragged.without_spare(
        mixed.flatten(0, 1).index_select(0, ragged.slots()) + (stain_of_k + stain_of_v)
    )


def _picked(x: Tensor, slots: Tensor) -> Tensor:
    return x.index_select(0, slots.flatten()).unflatten(0, slots.shape)


class _Tiles(NamedTuple):
    """The slots of queries `(M, Q)` and of their keys `(M, K)`, of which some are only padding."""

    queries: Tensor
    keys: Tensor
    is_key: Tensor
    line: Tensor | None
    """Each slot's, if a tile holds several."""
    sight: Sight

    def attend(self, q: Tensor, k: Tensor, v: Tensor, most: int | None) -> Tensor:
        """On `(M, Q or K, H, d)`. Given the `most` that Q can be, the same operators serve any Q."""
        q, k, v, length = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), q.shape[1]
        if self.line is None and not self.sight.needs_scores:
            mask = None if self.sight.causal else self.is_key[:, None, None]  # padding comes last
            return attend(q, k, v, mask, self.sight.causal).transpose(1, 2)
        if (count := -(-(most or length) // QUERY_BLOCK)) == 1:
            return self._block(q, k, v, self.queries).transpose(1, 2)
        places = torch.arange(count * (length // count + 2), device=q.device).clamp(max=length - 1)
        q, queries = (
            q[:, :, places].unflatten(2, (count, -1)),
            self.queries[:, places].unflatten(1, (count, -1)),
        )
        blocks = [  # each block's mask is built again in the backward pass
            checkpoint(self._block, block, k, v, slots, use_reentrant=False, preserve_rng_state=False)
            for block, slots in zip(q.unbind(2), queries.unbind(1), strict=True)
        ]
        return torch.cat(blocks, 2).transpose(1, 2).index_select(1, torch.arange(length, device=q.device))

    def _block(self, q: Tensor, k: Tensor, v: Tensor, queries: Tensor) -> Tensor:
        query, key, seen = queries[:, None, :, None], self.keys[:, None, None], self.is_key[:, None, None]
        if self.line is not None:
            seen = seen & (self.line[query] == self.line[key])
        if self.sight.causal:
            seen = seen & self.sight.is_past(query, key)
        if not self.sight.tables:
            return attend(q, k, v, seen)
        bias = summed_biases(self.sight.tables, self.sight.offsets(query[:, 0], key[:, 0])).transpose(0, 1)
        return attend(q, k, v, torch.where(seen, bias.to(k.dtype), -torch.inf))


@attend_ragged.checked_for_each_width
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    ragged = sample_lines(3, 0, 140, 1, 17, 0, 130, 0)
    n, precise = len(ragged.line), torch.promote_types(dtype, torch.float32)
    by_offset = Sight(True, ragged.place() // 4, (leaf(2, 9, dtype=precise),), (ragged.place() % 7,))
    for sight in (Sight(), Sight(causal=True), by_offset):
        yield sample(*(leaf(n, 2, width, dtype=dtype) for _ in range(3)), ragged, sight)


def _suits_varlen(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, sight: Sight) -> bool:
    scratch = ragged.n_lines() * q.shape[1] * q.shape[2] * SCRATCH_FOR_A_LINE
    fits = q.shape[2] <= WIDEST_HEAD and ragged.n_lines() <= MOST_ROWS and scratch <= MOST_SCRATCH
    return HAS_VARLEN and fits and not sight.needs_scores and suits_engines() and has_ampere(q.device)


@attend_ragged.route("gpu", torch.bfloat16, torch.float16, name="varlen", when=_suits_varlen)
def _varlen(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, sight: Sight) -> Tensor | None:
    """FlashAttention. It writes neither the outputs nor the gradients of spare slots."""
    from torch.nn.attention.varlen import varlen_attn

    if sight.needs_scores:
        return None
    width, spare = q.shape[-1], -q.shape[-1] % HEAD_MULTIPLE
    query, key, value = (
        ragged.without_spare(F.pad(part, (0, spare)) if spare else part) for part in (q, k, v)
    )
    starts, window = ragged.starts, (-1, 0 if sight.causal else -1)
    mixed = varlen_attn(
        query, key, value, starts, starts, ragged.most, ragged.most, scale=width**-0.5, window_size=window
    )
    twin = partial(attend_ragged.twin, ragged=ragged, sight=sight)
    return twice_differentiable(ragged.without_spare(mixed[..., :width]), twin, q, k, v)  # type: ignore[call-overload]


def _suits_flex(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, sight: Sight) -> bool:
    """It is compiled on first use, which only training pays back. It sums a bias's gradient in any order."""
    repeats = not (sight.tables and torch.are_deterministic_algorithms_enabled())
    return (
        HAS_TRITON
        and q.is_cuda
        and sight.needs_scores
        and q.shape[0] <= MOST_FLEX_SLOTS
        and q.requires_grad
        and repeats
        and suits_engines(unwatched=True)
        and has_ampere(q.device)
    )


@attend_ragged.route("gpu", torch.bfloat16, torch.float16, torch.float32, name="flex", when=_suits_flex)
def _flex(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, sight: Sight) -> Tensor | None:
    if not sight.needs_scores or (mixed := flex_on_lines(q, k, v, ragged, sight)) is None:
        return None

    def twin(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        return attend_ragged.twin(q, k, v, ragged, sight._replace(tables=tables))

    return twice_differentiable(mixed, twin, q, k, v, *sight.tables)
