"""The size, channels, range and scaling that a run gives its images."""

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
from ..rasters import Bands, choose_bands, later_bands
from ..values import ValueRules
from .decoding import FULL_RANGE, Decoder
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
    rules, (bands, channels) = ValueRules.among(options), _bands_and_channels(facts, places, options)
    if options["value_range"] and not facts["wide"].any():
        raise UsageError(
            "task.value_range is for images of more than 8 bits, and the training images have 8."
        )
    stored = {
        "resample": int(Resampling[(options["resample"] or "bilinear").upper()]),
        "bands": bands,
        "pixels": "floats" if facts["floats"].any() else "integers" if facts["wide"].any() else "bytes",
        "value_range": _range(options["value_range"], channels) or range_to_keep(train, facts, bands, rules),
    }
    patch = math.ceil(max(lattice.shape) / (4 if max(lattice.shape) <= 32 else 8))
    described = Description(lattice, channels, n_classes, pooled=True, patch=patch, facts=stored)
    mean, std = options["mean"], options["std"]
    if {len(given) for given in (mean, std) if given} - {channels}:
        raise UsageError(f"task.mean and task.std need one number for each of the {channels} channel(s).")
    if not (mean and std):
        if lattice.n_cells > HUGE_IMAGE:  # a few have pixels enough, and the memory check is yet to come
            places = places[:: math.ceil(len(places) * lattice.n_cells / VALUES_AT_ONCE)]
        decoder, parts = decoder_of(described, rules), in_parts(places, described)
        fitted = Scaling.fit(decoder.pixels(train.at(part), np.float64) / 255 for part in parts)
        mean, std = mean or fitted.mean, std or fitted.std
    return replace(described, input_scaling=Scaling(mean, std))


def as_trained(trained: Description, options: dict[str, Any]) -> Description:
    """For other images. Only their size and range may be set anew, and further bands left out."""
    assert trained.input_scaling
    fixed = {"channels": trained.d_input, "resample": Resampling(trained.facts["resample"]).name.lower()}
    require_as_trained(options, fixed | trained.input_scaling._asdict())
    bands = later_bands(trained.facts["bands"], options.get("bands"))
    value_range = _range(options.get("value_range"), trained.d_input) or trained.facts["value_range"]
    lattice = lattice_of(options.get("size") or trained.lattice.shape)
    return replace(
        trained, lattice=lattice, facts=trained.facts | {"value_range": value_range, "bands": bands}
    )


def require_fitting(pictures: Pictures, facts: np.ndarray, described: Description, rules: ValueRules) -> None:
    """Refuse now the images that the run cannot take, and say where it takes them on trust."""
    kinds = np.column_stack([facts["bands"], facts["use"][:, 0], facts["floats"]])
    one_of_each = np.unique(kinds, axis=0, return_index=True)[1]
    decoder_of(described, rules).pixels(pictures.at(one_of_each.tolist()), np.float32)
    kept = described.facts["value_range"]
    if kept and tuple(kept) not in (FULL_RANGE, (0, 1)):
        if narrow := int((~facts["wide"]).sum()):
            fact = f"{narrow:,} image(s) of {pictures.source} have only 8 bits"
            if described.facts["bands"] == "all" or described.facts["pixels"] == "floats":
                raise UsageError(
                    f"{fact}, unlike the others of the run. Give all in the same units and type."
                )
            note(f"{fact}. Their black and white are taken for the 16-bit values {kept[0]} and {kept[1]}.")
        return
    used = None if facts["floats"].any() else range_to_keep(pictures, facts, "visible", rules)
    if used and tuple(used) != FULL_RANGE:
        doubt = (
            f"The 16-bit images of {pictures.source} use only {used[0]:g} to {used[1]:g}, and the run takes "
            "0 for black and 65535 for white. Set task.value_range=[BLACK,WHITE] to what they have."
        )
        if described.facts["pixels"] == "bytes" and not kept:
            raise UsageError(doubt)
        note(doubt)


def pixels_summary(described: Description) -> str:
    facts, channels = described.facts, described.d_input
    kind = f"{channels} band(s)" if facts["bands"] == "all" else "grey" if channels == 1 else "RGB"
    kept = facts["value_range"]
    return f"{kind}, from {np.min(kept):g} to {np.max(kept):g}" if kept else kind


def decoder_of(described: Description, rules: ValueRules) -> Decoder:
    facts, shape = described.facts, described.lattice.shape
    is_floats = facts["pixels"] == "floats"
    return Decoder(
        shape, described.d_input, facts["resample"], facts["bands"], rules, facts["value_range"], is_floats
    )


def in_parts(places: np.ndarray, described: Description) -> list[list[int]]:
    """As many images at a time as are small enough to hold."""
    size = min(max(VALUES_AT_ONCE // (described.lattice.n_cells * described.d_input), 1), AT_ONCE)
    return [part.tolist() for part in torch.from_numpy(places).split(size)]


def lattice_of(size: Any) -> Lattice:
    lattice = Lattice((size, size) if isinstance(size, int) else size, AXES)
    if max(lattice.shape) > MAX_SIDE:
        raise UsageError(f"task.size={size} is past the limit of {MAX_SIDE:,} pixels a side.")
    return lattice


def _bands_and_channels(facts: np.ndarray, places: np.ndarray, options: dict[str, Any]) -> tuple[Bands, int]:
    """A number of channels that is given says what alpha is: 3 of RGBA are colour, and 4 are all."""
    bands, channels, usual = (
        options.get("bands"),
        options["channels"],
        int(np.bincount(facts["bands"]).argmax()),
    )
    if not bands:
        bands = choose_bands(facts["use"]) if channels in (None, usual) else "colour"
        bands = bands if channels in (None, 1, 3) else "all"
    if bands == "all":
        return bands, channels or usual
    if channels not in (None, 1, 3):
        raise UsageError(f"task.bands={bands} gives 1 or 3 channels, not task.channels={channels}.")
    return bands, channels or (1 if facts["grey"][places].all() else 3)


def _range(given: Any, channels: int) -> list[Any] | None:
    if given and (
        {np.shape(end) for end in given} not in ({()}, {(channels,)}) or np.greater_equal(*given).any()
    ):
        raise UsageError(
            f"task.value_range={list(given)} must be black and then white, which is larger. Both are a "
            f"number, or both a list with one for each of the {channels} channel(s)."
        )
    return given and list(given)
