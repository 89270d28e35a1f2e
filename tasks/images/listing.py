"""The images or Parquet files in a folder."""

from collections import Counter
from functools import cache
from pathlib import Path

from PIL import Image

from tdtrain.data.listing import users_files
from tdtrain.errors import UsageError, note


def readable_files(root: Path) -> list[Path]:
    """Its Parquet files, or if it has none its images. The other files are counted in a note."""
    files = [file for file in users_files(root, is_data) if "__MACOSX" not in file.parts[len(root.parts) :]]
    parquet = list(filter(is_parquet, files))
    used = parquet or [file for file in files if file == root or is_data(file)]
    if unused := sorted(set(files).difference(used)):
        kinds = Counter(file.suffix or "without a suffix" for file in unused).most_common(5)
        reason = "it holds Parquet files" if parquet else "they are no images that Pillow reads"
        note(
            f"{len(unused):,} file(s) in {root} are left out, since {reason}: "
            f"{', '.join(f'{count:,} {kind}' for kind, count in kinds)}. "
            f"One is {unused[0].relative_to(root)}."
        )
    if not used:
        raise UsageError(f"{root} holds no images that Pillow reads, and no Parquet files.")
    return used


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def is_data(file: Path) -> bool:
    return file.suffix.lower() in _image_suffixes() or is_parquet(file)


@cache
def _image_suffixes() -> frozenset[str]:
    """Pillow knows HDF5 by its header, but cannot read it."""
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return frozenset(readable - {".h5", ".hdf"})
