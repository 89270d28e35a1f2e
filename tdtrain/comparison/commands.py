"""The command that repeats one of a comparison's runs."""

import shlex
import shutil
import sys

from tdtrain.comparison.folder import THREADS
from tdtrain.config import presets
from tdtrain.config.build import with_task_defaults
from tdtrain.config.keys import flatten, is_object
from tdtrain.config.overrides import as_argument
from tdtrain.config.request import Request, identity
from tdtrain.config.schema import Config
from tdtrain.data.task import Task
from tdtrain.runs.folder import RunFolder
from tdtrain.runs.resume import FREE


def command_for(config: Config, folder: RunFolder, task: Task) -> str | None:
    """Trains a finished run again, in a new folder. On a CPU, the threads decide how sums round."""
    values = config.values() | {"out": None}
    if is_object({key: each for key, each in values.items() if key not in FREE}):
        return None
    parts = {key: identity(key, values[key]) for key in ("model", "mixer", "task", "optim", "scheduler")}
    parts = {
        key: each
        for key, each in parts.items()
        if key in ("model", "task") or each != presets.usual(key, parts["task"])
    }
    usual = flatten(with_task_defaults(Request(parts).config(allow_missing=True), task).values())
    keys = {
        key: each
        for key, each in flatten(values).items()
        if key.partition(".")[0] not in FREE and each != usual.get(key)
    }
    on_cpu = folder.config()["trainer"]["accelerator"] == "cpu" and (folder.path / THREADS).exists()
    threads = [f"OMP_NUM_THREADS={int((folder.path / THREADS).read_text())}"] if on_cpu else []
    program = ["tdtrain"] if shutil.which("tdtrain") else [sys.executable, "-m", "tdtrain"]
    return shlex.join(
        [
            *threads,
            *program,
            "train",
            *(f"{key}={as_argument(each)}" for key, each in (parts | keys).items()),
        ]
    )
