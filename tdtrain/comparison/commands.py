"""The command that repeats one of a comparison's runs."""

import shlex
import shutil
import sys

from tdtrain.comparison.folder import THREADS
from tdtrain.config import presets
from tdtrain.config.build import with_task_defaults
from tdtrain.config.keys import flatten, is_placeholder
from tdtrain.config.overrides import as_argument
from tdtrain.config.request import Request, identity
from tdtrain.data.task import Task
from tdtrain.runs.folder import RunFolder
from tdtrain.runs.resume import FREE


def command_for(folder: RunFolder, task: Task | None) -> str | None:
    """Trains a finished run again, in a new folder. On a CPU, the threads decide how sums round."""
    config = folder.config()
    values = {key: value for key, value in config.items() if key not in FREE}
    if any(map(is_placeholder, flatten(values).values())):
        return None
    parts = {key: part for key in (*presets.PARTS, *presets.OWN_CODE) if (part := identity(key, values[key]))}
    for key in ("mixer", "optim", "scheduler"):
        if parts.get(key) == presets.usual(key, parts.get("task")):
            del parts[key]
    parts |= {"pretrain": values["pretrain"]["name"]} if values["pretrain"] else {}
    usual = Request(parts).config(allow_missing=True)
    defaults = flatten((with_task_defaults(usual, task) if task else usual).values())
    keys = {key: value for key, value in flatten(values).items() if value != defaults.get(key)}
    on_cpu = config["trainer"]["accelerator"] == "cpu" and (folder.path / THREADS).exists()
    threads = [f"OMP_NUM_THREADS={int((folder.path / THREADS).read_text())}"] if on_cpu else []
    program = ["tdtrain"] if shutil.which("tdtrain") else [sys.executable, "-m", "tdtrain"]
    return shlex.join(
        [
            *threads,
            *program,
            "train",
            *(f"{key}={as_argument(value)}" for key, value in (parts | keys).items()),
        ]
    )
