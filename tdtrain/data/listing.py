"""The user's files in a folder, apart from hidden ones and those that tdtrain wrote there."""

from collections.abc import Callable
from pathlib import Path

from tdtrain.files import is_output_folder

# What a run or a comparison writes. These folders hold images of ours:
OUR_IMAGES = {"figures", "wandb", "earlier"}
# and these, unless they are a user's class of that name, hold none:
OUR_OTHERS = {
    *("run.json", "result.json", "config.yaml", "task.npz", "scores.npz", "model.safetensors", "metrics.csv"),
    *("plan.json", "comparison.json", "report.html", "study.csv", "multirun.yaml"),
    *("arguments.txt", "log.txt", "diverged.txt", "threads.txt"),
    *("checkpoints", "tables", "code", "runs", "tensorboard", "lightning", "lightning_logs", "slurm"),
}


def visible(folder: Path) -> list[Path]:
    """What lies directly in it, by name."""
    children = folder.iterdir() if folder.is_dir() else ()
    return sorted(
        (child for child in children if not child.name.startswith(".")), key=lambda child: child.name
    )


def users_files(
    folder: Path, is_data: Callable[[Path], bool] | None = None, parents: tuple[Path, ...] = ()
) -> list[Path]:
    """At any depth. A run's folder is passed over, unless `is_data` finds the user's data in it too."""
    if not folder.is_dir():
        return [folder]
    real, is_output = folder.resolve(), is_output_folder(folder)
    if real in parents or (is_output and not is_data):  # the first is a link back up
        return []
    found = []
    for child in visible(folder):
        if not (is_output and child.name in OUR_IMAGES):
            files = users_files(child, is_data, (*parents, real))
            found += (
                files if not (is_output and child.name in OUR_OTHERS) or _has_data(files, is_data) else []
            )
    return found if not (is_output and parents) or _has_data(found, is_data) else []


def _has_data(files: list[Path], is_data: Callable[[Path], bool] | None) -> bool:
    return is_data is not None and any(map(is_data, files))
