"""A trained run on other images and volumes."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tdtrain.data import Description
from tdtrain.data.task import Forward
from tdtrain.errors import UsageError, note

from ..values import as_array
from .files import Case, is_nifti, joined_channels, suffix_of, unlabelled_cases, with_every_channel
from .nifti import as_stored
from .preprocessing import Preprocessor
from .scans import Scan, ScanReader, mask_name, write_mask
from .windows import SlidingWindows


class Segmenter:
    def __init__(
        self, trained: Description, reader: ScanReader, windows: SlidingWindows, forward: Forward
    ) -> None:
        self.facts, self.reader, self.windows, self.forward = trained.facts, reader, windows, forward
        self.preprocessor = Preprocessor(**trained.facts["preprocessor"])
        self.labels = np.array(self.facts["labels"], np.min_scalar_type(max(self.facts["labels"])))

    def writers(self, source: Path) -> dict[str, Callable[[Path], None]]:
        cases = self._cases(source)
        names = [mask_name(case) for case in cases]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise UsageError(f"Two images in {source} would both get the mask {twice[0]}. Rename one.")
        if any(not name.endswith(suffix_of(case.images[0])) for name, case in zip(names, cases, strict=True)):
            note("Masks are written as PNG where the image's own format would change their labels.")
        return {name: partial(self._write, case) for name, case in zip(names, cases, strict=True)}

    def masks(self, data: Any) -> Any:
        """A mask for an image or a file, several for a list or a stack, and for a folder masks by name."""
        if isinstance(data, str | Path):
            cases = self._cases(path := Path(data).expanduser())
            masks = {case.name: self._as_stored(case) for case in cases}
            return masks if path.is_dir() else masks[cases[0].name]
        if isinstance(data, list | tuple):
            return [self.masks(image) for image in data]
        if isinstance(data, torch.Tensor):
            return torch.from_numpy(self.masks(as_array(data)).astype(np.int64))
        values, rank = as_array(data), len(self.windows.window)
        has_channels = values.ndim > rank and (
            values.shape[-1] == self.preprocessor.channels or (rank == 2 and values.shape[-1] in (1, 3))
        )
        extra = values.ndim - rank - has_channels
        if extra not in (0, 1) or not values.size:
            raise UsageError(
                f"The run segments numbers on {rank} axes, with {self.preprocessor.channels} channel(s) "
                f"last. It was given an array of shape {values.shape}."
            )
        if extra:
            return np.stack([self.masks(image) for image in data])
        spacing = tuple(self.preprocessor.spacing)  # an array has none of its own
        return self._segment(Scan(self.reader.array(data, rank, "The array"), spacing), "The array")

    def _cases(self, source: Path) -> list[Case]:
        """Numbered files are the channels of one image if the run needs them so."""
        cases, channels, bands = unlabelled_cases(source), self.preprocessor.channels, self.preprocessor.bands
        joined = joined_channels(cases)
        if bands == "all" and len(joined) < len(cases):
            lacks_channels = self.reader.image(cases[0], len(self.windows.window)).values.shape[-1] < channels
            return with_every_channel(joined) if lacks_channels else cases
        are_whole = all(len(case.images) == channels > 1 for case in joined)
        return joined if are_whole and bands == "visible" else cases

    def _as_stored(self, case: Case) -> np.ndarray:
        file = case.images[0]
        mask = self._segment(self.reader.image(case, len(self.windows.window)), file)
        return as_stored(mask, file) if is_nifti(file) else mask

    def _write(self, case: Case, target: Path) -> None:
        write_mask(self._as_stored(case), case.images[0], target, self.facts["palette"])

    def _segment(self, scan: Scan, source: object) -> np.ndarray:
        x, mask, done = self.preprocessor(scan, source), np.empty(scan.shape, self.labels.dtype), 0
        for slab in self.windows.logits(self.forward, x, scan.shape):
            mask[done : (done := done + len(slab))] = self.labels[slab.argmax(-1).numpy()]
        return mask
