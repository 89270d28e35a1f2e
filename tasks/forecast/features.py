"""What the model sees of a window: numbers near 1, whatever the size or trend of the series."""

import numpy as np

from .cycles import HARMONICS
from .scales import divide
from .windows import Framing, Windows

FLOOR = 0.1  # of the training std: a calm window may still be followed by a jump


def correction_scale(windows: Windows) -> np.ndarray:
    """The unit of a window's inputs, and of the model's correction. It is 0 for a constant series."""
    return np.hypot(windows.spread, FLOOR * windows.std)


def token_ends(origins: np.ndarray, framing: Framing) -> np.ndarray:
    """`(windows, tokens)`: the step that follows each token. The last is the origin."""
    return origins[:, None] + np.arange(1 - framing.time_tokens, 1) * (framing.context // framing.time_tokens)


def feature_count(framing: Framing, n_covariates: int, cycles: list[float], gap_flags: bool) -> int:
    steps = framing.context // framing.time_tokens
    return (steps * (1 + gap_flags) + 2) * (1 + n_covariates) + 2 * HARMONICS * len(cycles)


def cell_features(targets: Windows, covariates: Windows, cycles: np.ndarray, gap_flags: bool) -> np.ndarray:
    """`(windows, tokens, series, features)`. A key's covariates are shown to each of its targets."""
    n_windows, n_tokens, _ = cycles.shape
    own = _tokens(targets, n_tokens, gap_flags)
    cells = own.shape[:-1]
    shared = _tokens(covariates, n_tokens, gap_flags)
    parts = [own, shared.reshape(*cells[:-1], 1, -1), cycles[:, :, None, None]]
    features = np.concatenate([np.broadcast_to(part, (*cells, part.shape[-1])) for part in parts], -1, dtype=np.float32)
    return features.reshape(n_windows, n_tokens, -1, features.shape[-1])


def _tokens(windows: Windows, n_tokens: int, gap_flags: bool) -> np.ndarray:
    """`(windows, tokens, keys, channels, features)`: the shape of the window, then its level and size."""
    scale = correction_scale(windows)
    steps = [divide(windows.filled - windows.level, scale)]
    if gap_flags:
        steps.append(np.isnan(windows.observed))
    *lead, context = windows.filled.shape
    pieces = [each.reshape(*lead, n_tokens, context // n_tokens) for each in steps]
    size = np.arcsinh(divide(np.stack([windows.level - windows.mean, windows.spread], -1), windows.std[..., None]))
    return np.moveaxis(np.concatenate([*pieces, size.repeat(n_tokens, -2)], -1, dtype=np.float32), -2, 1)
