"""Windows as `Lines`, so that attention inside them needs no rows, padding or sorting."""

import math
from collections.abc import Sequence

import torch

from tdtrain.lattice.layout import Layout
from tdtrain.lattice.rules import StepWindows, Windows
from tdtrain.ops import Lines


def window_lines(
    layout: Layout, lead: Sequence[int], windows: Windows, spans: StepWindows, causal: bool
) -> Lines:
    """For a batch of `lead`, `(B, [T])`, whose steps are cut into `spans`. Each line is one whole window."""
    coords, n_samples, n_steps = layout.coords, lead[0], math.prod(lead[1:])
    if layout.lead:
        samples, steps = coords[:, 0], coords[:, 1 : layout.lead].sum(1)  # 0 without time
    else:  # a sample is one frame, and all have the same places
        samples, steps = coords.new_zeros(()), torch.arange(n_steps, device=coords.device).unsqueeze(1)
    n_spans, depth = sum(count for count, _ in spans.runs(n_steps)), min(spans.first, n_steps)
    rows, places = windows.rows_and_places(coords[:, layout.lead :])
    lines = (samples * n_spans + spans.window_of(steps)) * windows.n_rows + rows
    places = (lines * depth + spans.place_of(steps)) * windows.longest + places
    grid = n_samples * n_spans * windows.n_rows, depth * windows.longest, 1
    frames = 1 if layout.lead else n_samples
    return Lines(grid, n_samples, frames, places.flatten(), windows.longest if causal else None)
