"""A finished run, as the commands that use one need it."""

from pathlib import Path
from typing import Any

import torch

from tdtrain.cli.assemble import task_class, task_options
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.training.folder import RunFolder
from tdtrain.training.loading import load
from tdtrain.training.parts import UserPart
from tdtrain.training.predictor import Predictor


class StoredRun:
    """From a command's `run`, `trust_code` and, if it has one, `device`."""

    def __init__(self, keys: dict[str, Any]) -> None:
        self.folder, self.trust_code = RunFolder.finished(keys["run"]), keys["trust_code"]
        self.description, self.config = self.folder.description(), self.folder.config()
        self.device = _device(str(keys.get("device", "cpu")))

    def model(self, lattice: Lattice | None = None) -> Predictor:
        return load(self.folder.path, self.device, lattice=lattice, trust_code=self.trust_code)

    def task(self, changes: dict[str, Any] | None = None) -> tuple[type[Task], dict[str, Any]]:
        """The task's class and options."""
        name = self.folder.record()["task"]
        kind = task_class(
            str(self.folder.trusted(part, self.trust_code)) if (part := UserPart.parse(name)) else name
        )
        stored = {key: value for key, value in self.config["task"].items() if key != "name"}
        return kind, task_options(kind, stored | (changes or {}))

    def output(self, path: str, *inputs: str) -> Path:
        """`path`, unless writing it would destroy an input or a part of the run."""
        output, folder = Path(path).expanduser(), self.folder
        kept = [*map(Path, inputs), *(each for each in vars(folder).values() if each != folder.path)]
        if output.is_dir() and output.suffix != ".zarr":
            raise UsageError(f"output={path} is a folder. Name a file.")
        if output.exists() and any(each.exists() and output.samefile(each) for each in kept):
            raise UsageError(f"output={path} would overwrite an input. Choose another name.")
        return output


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if (
        name != "cpu"
        and name
        not in [f"cuda:{i}" for i in range(torch.cuda.device_count())] + ["cuda"] * torch.cuda.is_available()
    ):
        raise UsageError(
            f"device={name} is not on this machine. Use auto, cpu, or a CUDA GPU such as cuda:0."
        )
    return torch.device(name)
