"""Whether a command may continue the run in its folder."""

from typing import Any, Literal

from tdtrain.errors import UsageError
from tdtrain.training.display import say, show_result
from tdtrain.training.folder import RunFolder
from tdtrain.training.keys import flatten

# What may change between attempts, because it does not alter the result.
FREE = (
    "out",
    "num_workers",
    "compile",
    "check_memory",
    "trust_code",
    "checkpoint",
    "logger",
    "model.checkpoint",
    "model.chunk",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.strategy",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.deterministic",
    "trainer.benchmark",
    "trainer.detect_anomaly",
    "trainer.profiler",
)


def standing(
    folder: RunFolder, config: dict[str, Any], digests: dict[str, str]
) -> Literal["new", "unfinished", "finished"]:
    """Refuses a folder that holds another run. One that died before its first checkpoint counts as new."""
    if not folder.record_file.exists():
        ours = (folder.config_file, folder.metrics, folder.weights, folder.result_file, folder.checkpoint)
        for taken in filter(lambda path: path.exists(), ours):
            raise UsageError(
                f"out={folder.path} is not a run folder, and {taken} would be lost. Choose another."
            )
        return "new"
    finished = folder.result_file.exists()
    if not finished and not folder.checkpoint.exists():
        return "new"
    if changes := _changes(flatten(folder.config()), folder.record()["digests"], flatten(config), digests):
        raise UsageError(
            f"{folder.path} holds a run with other settings:\n"
            + "".join(f"  {change}\n" for change in changes[:6])
            + f"  and {len(changes) - 6} more\n" * (len(changes) > 6)
            + "Restore them to continue it, or choose another out=. To build on its weights, use init_from=."
        )
    return "finished" if finished else "unfinished"


def report_finished(folder: RunFolder) -> None:
    say(f"{folder.path} has finished, and is left as it is.")
    show_result(folder.result())


def _changes(
    old: dict[str, Any], old_digests: dict[str, str], new: dict[str, Any], digests: dict[str, str]
) -> list[str]:
    changes = []
    for key in old | new:
        if key in FREE or key.partition(".")[0] in FREE:
            continue
        if key in old_digests and key in digests:
            if old_digests[key] != digests[key]:
                changes.append(f"{key}: the contents of {new[key]} are not those that it was trained with")
        elif old.get(key) != new.get(key):
            changes.append(f"{key} was {old.get(key)}, and is now {new.get(key)}")
    return changes
