"""FlexAttention over lines that lie end to end."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.ragged import Ragged
from tdtrain.ops.sight import Sight, column_of

BLOCK = 128  # slots, as FlexAttention's kernels are tuned
MOST_FLEX_SLOTS = 2**19  # its tables hold a number for each pair of blocks
NARROWEST_HEAD = 16  # that Triton multiplies


def flex_on_lines(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, sight: Sight) -> Tensor | None:
    """As `attend_ragged`, or None if nothing is being compiled any more."""
    function = _if_compiled if torch.compiler.is_compiling() else _compiled()
    return function(q, k, v, ragged._replace(buckets=()), sight)


@cache
def _compiled() -> Callable[..., Tensor | None]:
    return torch.compile(_if_compiled)


def _if_compiled(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, sight: Sight) -> Tensor | None:
    """Uncompiled, as it is past torch's limit on recompiling, FlexAttention would hold all N² scores."""
    from torch.nn.attention.flex_attention import flex_attention

    if not torch.compiler.is_compiling():
        return None

    def with_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        for table, offset in zip(sight.tables, sight.offsets(query, key), strict=True):
            score = score + table[head, column_of(offset, table)]
        return score

    (k, stain_of_k), (v, stain_of_v) = ragged.quarantined(k), ragged.quarantined(v)
    width = q.shape[-1]
    spare = max(NARROWEST_HEAD - width, 0)
    q, k, v = (F.pad(part.transpose(0, 1)[None], (0, spare)).contiguous() for part in (q, k, v))
    mixed: Any = flex_attention(
        q, k, v, with_bias if sight.tables else None, _block_mask(ragged, sight), scale=width**-0.5
    )
    return ragged.without_spare(mixed[0, :, :, :width].transpose(0, 1) + (stain_of_k + stain_of_v))


def _block_mask(ragged: Ragged, sight: Sight) -> Any:
    """Each block of slots meets the blocks that its lines reach. torch would try all N² pairs."""
    from torch.nn.attention.flex_attention import BlockMask

    line, n, device = ragged.line, ragged.line.shape[0], ragged.line.device

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        same = line[query] == line[key]
        return same & sight.is_past(query, key) if sight.causal else same

    own = torch.arange((n + BLOCK - 1) // BLOCK, device=device)
    # Spare slots need only meet those of their own block.
    lowest = torch.where(line[own * BLOCK] < ragged.n_lines(), ragged.starts[line[own * BLOCK]] // BLOCK, own)
    last_line = line[(own * BLOCK + BLOCK - 1).clamp(max=n - 1)]
    ends = ragged.starts[(last_line + 1).clamp(max=ragged.n_lines())]
    highest = torch.maximum((ends - 1) // BLOCK, own)

    def between(first: Tensor, last: Tensor) -> tuple[Tensor, Tensor, None, None]:
        blocks = torch.minimum(first.unsqueeze(1) + own, last.unsqueeze(1))
        return (last - first + 1).int()[None, None], blocks.int()[None, None], None, None

    in_order = sight.causal and sight.steps is None
    keys, queries = (
        between(lowest, own if in_order else highest),
        between(own if in_order else lowest, highest),
    )
    return BlockMask((n, n), *keys, *queries, (BLOCK, BLOCK), is_seen)
