"""Naive references: Python loops over samples, lines and steps, with no packing, padding or chunks.

This is the only test module that knows where the library keeps its weights.
"""

import functools
import itertools
import math
from collections import defaultdict

import torch
from torch.nn import functional as F

from tdtrain.mixers import Attention, Mixer, Rows

EVERY = slice(None)


def normed(x):
    """A LayerNorm as it starts, with no gain or offset."""
    return F.layer_norm(x, x.shape[-1:])


def lines(dims, dim):
    """The index of every line along `dim`."""
    return itertools.product(*([EVERY] if i == dim else range(size) for i, size in enumerate(dims)))


def mix(mixer, tokens, causal):
    rows = [Rows(causal=causal)] if isinstance(mixer, Mixer) else []
    return mixer(tokens[None], *rows)[0]


def sweep(mixer, h, exists, dim, causal, backward=False):
    """Lines with the same cells present share a call, which keeps the tests quick."""
    out, alike = torch.zeros_like(h), defaultdict(list)
    for line in lines(exists.shape, dim):
        alike[tuple(exists[line].tolist())].append(line)
    alike.pop((False,) * h.shape[dim], None)
    for pattern, group in alike.items():
        with_gaps = getattr(mixer, "keeps_gaps", False)
        cells = [i for i, present in enumerate(pattern) if present or with_gaps][:: -1 if backward else 1]
        kept = torch.tensor(pattern)[cells].expand(len(group), -1)
        tokens = torch.where(kept[..., None], torch.stack([h[line] for line in group])[:, cells], 0)
        rows = [Rows(causal, kept if with_gaps else None)] if isinstance(mixer, Mixer) else []
        for line, mixed in zip(group, torch.where(kept[..., None], mixer(tokens, *rows), 0), strict=True):
            out[line][cells] = mixed
    return out


def axial(mixers, plan, lattice, x, exists, causal=True):
    h = torch.where(exists[..., None], x, 0)
    for mixer, (axis, direction) in zip(mixers, plan, strict=True):
        one_way = direction != "both" or (causal and axis == "time")
        dim = 1 + lattice.axis_names.index(axis)
        h = h + sweep(mixer, normed(h), exists, dim, one_way, direction == "backward")
    return h


def flatten(mixers, lattice, x, exists, causal=True):
    out = torch.zeros_like(x)
    causal = causal and lattice.time
    for sample in range(len(x)):
        h, steps = x[sample][exists[sample]], exists[sample].nonzero()[:, 0]
        for layer, mixer in enumerate(mixers if len(h) else []):
            tokens, update = normed(h), torch.zeros_like(h)
            if causal and isinstance(mixer, Attention):
                for step in steps.unique():
                    update[steps == step] = mix(mixer, tokens[steps <= step], False)[
                        steps[steps <= step] == step
                    ]
            else:
                mirrored = causal and layer % 2 == 1 and isinstance(mixer, Mixer)
                order = sorted(range(len(h)), key=lambda i: (steps[i], -i)) if mirrored else EVERY
                update[order] = mix(mixer, tokens[order], causal)
            h = h + update
        out[sample][exists[sample]] = h
    return out


def windows(mixers, lattice, x, exists, causal=True, window=2, scan="raster", join_time=True):
    h, causal = torch.where(exists[..., None], x, 0), causal and lattice.time and join_time
    sizes = [window] * len(lattice.axis_names) if isinstance(window, int) else window
    steps, *sizes = sizes if len(sizes) > lattice.rank else [exists.shape[1], *sizes]
    box, scans = [*map(min, sizes, lattice.shape)], 0
    for layer, mixer in enumerate(mixers):
        axes = zip(lattice.shape, box, lattice.wraps, strict=True)
        along = [windows_along(length, size, layer % 2, wraps) for length, size, wraps in axes]
        path = scan_path(scan, box, scans)
        if scan != "cyclic" and causal and layer % 2 and isinstance(mixer, Mixer):
            path = path[::-1]
        scans += not isinstance(mixer, Attention)
        rows = []
        for sample, times, spans in itertools.product(
            range(len(x)), _times(lattice, exists, steps, layer % 2, join_time), itertools.product(*along)
        ):
            cells = [tuple(span[i] for span, i in zip(spans, place, strict=True)) for place in path]
            rows.append([(sample, *time, *cell) for time in times for cell in cells if None not in cell])
        h = h + mix_rows(mixer, normed(h), exists, rows, causal)
    return h


def _times(lattice, exists, size, shifted, join_time):
    """The steps of each window."""
    if not lattice.time:
        return [[()]]
    n = exists.shape[1]
    edges = [0, *range(size + shifted * (size // 2), n, size), n] if join_time else range(n + 1)
    return [[(step,) for step in range(*span)] for span in itertools.pairwise(edges)]


def windows_along(length, size, shifted, wraps):
    """The cell at each place of each window, or None."""
    early = size - size // 2 if shifted and 1 < size < length else 0
    cells = [*range(length)]
    cells = cells[length - early :] + cells[: length - early] if wraps else [None] * early + cells
    return [(cells[start : start + size] + [None] * size)[:size] for start in range(0, len(cells), size)]


def mix_rows(mixer, h, exists, rows, causal):
    """`rows` are lists of indices. Causal attention sees the whole of its own step."""
    update = torch.zeros_like(h)
    for row in filter(None, ([cell for cell in row if exists[cell]] for row in rows)):
        cells = tuple(torch.tensor(row).T)
        if causal and isinstance(mixer, Attention):
            later = cells[1][:, None] < cells[1]
            update[cells] = attention(mixer, h[cells], False, torch.where(later, -torch.inf, 0))
        else:
            update[cells] = mix(mixer, h[cells], causal)
    return update


def scan_path(scan, shape, layer=0):
    """Every cell of a box, in order."""
    cells = [*itertools.product(*map(range, shape))]
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if scan == "snake":
        return snake(shape)
    if scan == "hilbert" and len(long) > 1:
        assert len(long) == 2
        first, second = sorted(long, key=lambda axis: (shape[axis] - 1).bit_length())
        curve = hilbert_square((max(shape) - 1).bit_length())
        return sorted(cells, key=lambda cell: curve.index((cell[first], cell[second])))
    if scan == "cyclic" and long:
        turn = layer % len(long)
        backward = (layer // len(long) + turn) % 2 == 1
        return sorted(cells, key=lambda cell: [cell[i] for i in long[turn:] + long[:turn]], reverse=backward)
    return cells


def snake(shape):
    if not shape:
        return [()]
    inner = snake(shape[1:])
    return [(i, *cell) for i in range(shape[0]) for cell in (inner[::-1] if i % 2 else inner)]


def hilbert_square(order):
    """Four copies of the curve of one order less, the first and the last of them mirrored."""
    if not order:
        return [(0, 0)]
    part, half = hilbert_square(order - 1), 2 ** (order - 1)
    return [
        *((j, i) for i, j in part),
        *((i, j + half) for i, j in part),
        *((i + half, j + half) for i, j in part),
        *((2 * half - 1 - j, half - 1 - i) for i, j in part),
    ]


def kernel(stack, mixers, x, exists, causal=True):
    lattice, h = stack.lattice, torch.where(exists[..., None], x, 0)
    space = _pooled_frame if stack.kernel == "pooled" else _per_line_frame
    for layer, branch in enumerate(stack.branches[:: 1 + lattice.time]):
        update = torch.zeros_like(h)
        for frame in itertools.product(*map(range, h.shape[: 1 + lattice.time])):
            if exists[frame].any():
                update[frame][exists[frame]] = branch.op.out(
                    space(branch.op, normed(h[frame]), exists[frame])
                )
        h = h + update
        if lattice.time:
            h = h + sweep(mixers[layer], normed(h), exists, 1, causal)
    return h


def _long_dims(exists):
    return [dim for dim, size in enumerate(exists.shape) if size > 1]


def _kernel_matrix(kernel, features):
    """`(A, D)` to `(H, A, A)`."""
    q, k = kernel.qk(features).unflatten(1, (2, kernel.n_heads, -1)).permute(1, 2, 0, 3)
    if kernel.qk_gain is not None:
        q, k = (part / (part.square().mean(-1, keepdim=True) + 1e-6).sqrt() for part in (q, k))
        q = q * kernel.qk_gain
    scores = q @ k.mT / q.shape[-1] ** 0.5
    weights = scores.softmax(-1) if kernel.gate == "softmax" else scores / len(features)
    share = 0 if kernel.identity_logit is None else (4 * kernel.identity_logit).sigmoid()[:, None, None]
    return (1 - share) * weights + share * torch.eye(len(features))


def _pooled_frame(op, h, exists):
    """The full matrix between present cells, whose entries are products over the axes."""
    cells, features = exists.nonzero(), h[exists]
    weights = h.new_ones(op.n_heads, len(cells), len(cells))
    for pooled, dim in zip(op.kernels, _long_dims(exists), strict=True):
        slices, place = cells[:, dim].unique(return_inverse=True)
        means = torch.stack([features[cells[:, dim] == i].mean(0) for i in slices])
        weights = weights * _kernel_matrix(pooled.kernel, normed(means))[:, place][:, :, place]
    if op.normalised:
        weights = weights / weights.sum(-1, keepdim=True)
    return _apply_heads(weights, op.value(features))


def _per_line_frame(op, h, exists):
    values = op.value(h)
    for along, dim in zip(op.sweeps, _long_dims(exists), strict=True):
        mixed = torch.zeros_like(values)
        for line in lines(exists.shape, dim):
            if (kept := exists[line]).any():
                mixed[line][kept] = _apply_heads(
                    _kernel_matrix(along.mixer, h[line][kept]), values[line][kept]
                )
        values = mixed
    return values[exists]


def _apply_heads(weights, values):
    return torch.einsum("hij,jhd->ihd", weights, values.unflatten(1, (len(weights), -1))).flatten(1)


def attention(mixer, x, causal, bias=0):
    q, k, v = mixer.qkv(x).unflatten(1, (3, mixer.n_heads, -1)).unbind(1)  # (L, H, d)
    scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5 + bias
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return mixer.out(_apply_heads(scores.softmax(-1), v.flatten(1)))


def conv(mixer, x, causal):
    value, gate = mixer.value_and_gate(x).chunk(2, -1)
    for level, taps in enumerate(mixer.taps):
        reach = (taps.shape[1] - 1) * 2**level
        first = -reach if causal else reach // 2 - reach
        sources = [[(tap, i + first + tap * 2**level) for tap in range(taps.shape[1])] for i in range(len(x))]
        value = torch.stack(
            [
                value[i] + sum(taps[:, tap] * value[j] for tap, j in sources[i] if 0 <= j < len(x))
                for i in range(len(x))
            ]
        )
    return mixer.out(value * F.silu(gate))


def longconv(mixer, x, causal, spacing=1.0, periodic=False):
    """A direct sum over pairs of cells."""
    value, gate = mixer.value_and_gate(x).chunk(2, -1)
    n, taps, last = len(x), mixer.taps, mixer.knots.shape[1] // 2

    @functools.cache
    def weight(lag):
        far = abs(lag) * spacing
        place = min(far if far <= taps else taps * (1 + math.log(far / taps)), last)
        place = last + math.copysign(place, lag)
        low, high = mixer.knots[:, math.floor(place)], mixer.knots[:, math.ceil(place)]
        return (low + (high - low) * (place % 1)) * spacing / max(far / taps, 1)

    def lag(i, j):
        return min(i - j - n, i - j, i - j + n, key=abs) if periodic else i - j

    sources = [range(i + 1 if causal else n) for i in range(n)]
    mixed = torch.stack([sum(weight(lag(i, j)) * value[j] for j in sources[i]) for i in range(n)])
    return mixer.out(mixed * F.silu(gate))


def s4d(mixer, x, causal, spacing=1.0):
    a = torch.complex(-mixer.log_decay.exp(), mixer.frequency)
    a_bar = (a * mixer.log_dt.exp()[:, None] * spacing).exp()
    b_bar, c = (a_bar - 1) / a, torch.complex(*mixer.readout)

    def scan(inputs):
        state, outputs = 0, []
        for u in inputs:
            state = a_bar * state + b_bar * u[:, None]
            outputs.append(2 * (c * state).sum(1).real)
        return torch.stack(outputs)

    y, half = scan(x), x.shape[1] // 2
    if not causal:
        y = torch.cat([y[:, :half], scan(x.flip(0)).flip(0)[:, half:]], 1)
    return F.glu(mixer.out(F.gelu(y + mixer.skip * x)))


def _two_scans(scan, mixer, x, causal):
    second = scan(mixer.second, x) if causal else scan(mixer.second, x.flip(0)).flip(0)
    return mixer.out(torch.cat([scan(mixer.first, x), second], 1))


def recurrent(mixer, x, causal):
    def scan(part, inputs):
        state, outputs = None, []
        for u in inputs:
            y, state = part.cell(u[None], state)
            outputs.append(y[0])
        return torch.stack(outputs)

    return _two_scans(scan, mixer, x, causal)


def mamba(mixer, x, causal, spacing=1.0):
    def scan(part, u):
        taps = part.conv_weight.shape[1]
        windows = F.pad(part.to_xbc(u), (0, 0, taps - 1, 0)).unfold(0, taps, 1)
        values, b, c = F.silu((windows * part.conv_weight).sum(-1) + part.conv_bias).split(part.sizes, 1)
        dt = F.softplus(part.to_dt(u) + part.dt_bias) * spacing
        values = values.unflatten(1, (dt.shape[1], -1))  # (L, H, P)
        decay = (-dt * part.log_rate.exp()).exp()[..., None, None]
        state, outputs = 0, []
        for keep, step, value, write, read in zip(decay, dt, values, b, c, strict=True):
            state = keep * state + (step[:, None] * value)[..., None] * write  # (H, P, N)
            outputs.append(state @ read)
        y = torch.stack(outputs) + part.skip[:, None] * values
        return part.norm(y.flatten(1) * F.silu(part.to_gate(u)))

    return _two_scans(scan, mixer, x, causal)


MIXERS = {
    "attention": attention,
    "lstm": recurrent,
    "gru": recurrent,
    "conv": conv,
    "longconv": longconv,
    "s4d": s4d,
    "mamba": mamba,
}
