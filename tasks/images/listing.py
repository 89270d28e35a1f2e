"""The user's files in a folder, apart from those that tdtrain wrote there."""

from collections import Counter
from functools import cache
from pathlib import Path

from PIL import Image

from tdtrain.errors import UsageError, note
from tdtrain.files import is_output_folder

# What a run or a comparison writes. These folders hold images of ours:
OUR_IMAGES = {"figures", "wandb", "earlier"}
# and these, unless they are a user's class of that name, hold none:
OUR_OTHERS = {
    *("run.json", "result.json", "config.yaml", "task.npz", "scores.npz", "model.safetensors", "metrics.csv"),
    *("plan.json", "comparison.json", "report.html", "study.csv", "multirun.yaml"),
    *("arguments.txt", "log.txt", "diverged.txt", "threads.txt"),
    *(
        "checkpoints",
        "tables",
        "code",
        "runs",
        "tensorboard",
        "lightning",
        "lightning_logs",
        "slurm",
        "earlier",
    ),
}


def users_files(folder: Path, parents: tuple[Path, ...] = ()) -> list[Path]:
    """In order, without hidden ones. `out=` may be among the images, or be their folder."""
    if not folder.is_dir():
        return [folder]
    if (real := folder.resolve()) in parents:  # a link back up
        return []
    found, is_output = [], is_output_folder(folder)
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.name.startswith(".") or (is_output and child.name in OUR_IMAGES):
            continue
        files = users_files(child, (*parents, real))
        if not (is_output and child.name in OUR_OTHERS) or any(map(_is_data, files)):
            found += files
    return found if not (is_output and parents) or any(map(_is_data, found)) else []


def readable_files(root: Path) -> list[Path]:
    """Its Parquet files, or if it has none its images. The other files are counted in a note."""
    files = [file for file in users_files(root) if "__MACOSX" not in file.parts[len(root.parts) :]]
    parquet = list(filter(is_parquet, files))
    used = parquet or [file for file in files if file == root or _is_data(file)]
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


def _is_data(file: Path) -> bool:
    return file.suffix.lower() in _image_suffixes() or is_parquet(file)


@cache
def _image_suffixes() -> frozenset[str]:
    """Pillow knows HDF5 by its header, but cannot read it."""
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return frozenset(readable - {".h5", ".hdf"})
