"""A stored `Architecture`, as the dict of its fields."""

from typing import Any

FLAGS = ("norm", "residual", "join_time", "qk_norm", "identity")
"""Formats 1 and 2 took any value of these for its truth, so `norm=rms` was a LayerNorm."""
OTHER_SHAPE = {None: "finer", "fno": "finer", "unet": "larger"}
"""What each built-in model made of another lattice, whatever the task."""


def upgraded(architecture: dict[str, Any]) -> dict[str, Any]:
    model, options = architecture.get("model"), architecture["options"]
    if model not in tuple(OTHER_SHAPE):
        return architecture
    changed = {"mask_channel": False} if model else as_flags(options)
    if architecture.get("composition") in ("flatten", "kernel"):  # they took the key, and mixed both ways
        options = options | {"directions": None}
    return architecture | {"options": options | changed | {"other_shape": OTHER_SHAPE[model]}}


def as_flags(options: dict[str, Any]) -> dict[str, bool]:
    return {key: bool(options[key]) for key in FLAGS if key in options}
