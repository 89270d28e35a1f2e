"""The size, colour mode, range and scaling that a run gives its images."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling

from tdtrain.data import Description, Scaling
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

from ..arguments import require_as_trained
from .decoding import Decoder
from .inspection import AT_ONCE, range_to_keep, surveyed
from .pictures import Pictures

MAX_SIDE = 4096
MAX_GUESSED_SIDE = 224
VALUES_AT_ONCE = 2**25
HUGE_IMAGE = 1024**2
AXES = ("height", "width")


def fit_preprocessing(
    train: Pictures, facts: np.ndarray, n_classes: int, options: dict[str, Any]
) -> Description:
    """From the `options` that are set, and for the rest from a survey of `train`, whose `facts` are given."""
    places = surveyed(np.arange(len(train)))
    usual = np.median(facts["shape"][places], 0)
    guess = np.maximum(usual * min(1, MAX_GUESSED_SIDE / usual.max()), 1).round().astype(int).tolist()
    lattice = lattice_of(options["size"] or guess)
    channels = options["channels"] or (1 if facts["grey"][places].all() else 3)
    if options["value_range"] and not facts["wide"].any():
        raise UsageError("task.value_range is for 16-bit images, and the training images have 8 bits.")
    stored = {
        "resample": int(Resampling[(options["resample"] or "bilinear").upper()]),
        "value_range": _range(options["value_range"]) or range_to_keep(train, facts),
    }
    patch = math.ceil(max(lattice.shape) / (4 if max(lattice.shape) <= 32 else 8))
    described = Description(lattice, channels, n_classes, pooled=True, patch=patch, facts=stored)
    mean, std = options["mean"], options["std"]
    if {len(each) for each in (mean, std) if each} - {channels}:
        raise UsageError(f"task.mean and task.std need one number for each of the {channels} channel(s).")
    if not (mean and std):
        if lattice.n_cells > HUGE_IMAGE:  # a few have pixels enough, and the memory check is yet to come
            places = places[:: math.ceil(len(places) * lattice.n_cells / VALUES_AT_ONCE)]
        decoder, parts = decoder_of(described), in_parts(places, described)
        fitted = Scaling.fit(decoder.pixels(train.at(part), np.float64) / 255 for part in parts)
        mean, std = mean or fitted.mean, std or fitted.std
    return replace(described, input_scaling=Scaling(mean, std))


def as_trained(trained: Description, options: dict[str, Any]) -> Description:
    """For other images. Only their size and range may be set anew."""
    assert trained.input_scaling
    fixed = {"channels": trained.d_input, "resample": Resampling(trained.facts["resample"]).name.lower()}
    require_as_trained(options, fixed | trained.input_scaling._asdict())
    value_range = _range(options.get("value_range")) or trained.facts.get("value_range")
    lattice = lattice_of(options.get("size") or trained.lattice.shape)
    return replace(trained, lattice=lattice, facts=trained.facts | {"value_range": value_range})


def note_other_depth(pictures: Pictures, facts: np.ndarray, described: Description) -> None:
    if kept := described.facts["value_range"]:
        if narrow := int((~facts["wide"]).sum()):
            note(
                f"{narrow:,} image(s) of {pictures.source} do not have 16 bits. Their black and white are "
                f"taken for the 16-bit values {kept[0]:g} and {kept[1]:g}."
            )
    elif used := range_to_keep(pictures, facts):
        note(
            f"The 16-bit images of {pictures.source} use only {used[0]} to {used[1]}, and the run takes 0 "
            "for black and 65535 for white. If they have others, set task.value_range=[BLACK,WHITE]."
        )


def decoder_of(described: Description) -> Decoder:
    facts = described.facts
    return Decoder(described.lattice.shape, described.d_input, facts["resample"], facts["value_range"])


def in_parts(places: np.ndarray, described: Description) -> list[list[int]]:
    """As many images at a time as are small enough to hold."""
    size = min(max(VALUES_AT_ONCE // (described.lattice.n_cells * described.d_input), 1), AT_ONCE)
    return [part.tolist() for part in torch.from_numpy(places).split(size)]


def lattice_of(size: Any) -> Lattice:
    lattice = Lattice((size, size) if isinstance(size, int) else size, AXES)
    if max(lattice.shape) > MAX_SIDE:
        raise UsageError(f"task.size={size} is past the limit of {MAX_SIDE:,} pixels a side.")
    return lattice


def _range(given: Any) -> list[float] | None:
    if given and given[0] >= given[1]:
        raise UsageError(f"task.value_range={list(given)} must be black and then white, which is larger.")
    return given and list(given)
