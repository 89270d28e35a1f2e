"""The run folder: where things are, and the record from which a model is rebuilt. All of it is plain data."""

import io
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors
import safetensors.torch
import yaml
from torch import Tensor

from tdtrain.data.description import Description, Scaling
from tdtrain.errors import UsageError
from tdtrain.files import write_bytes, write_json, write_text
from tdtrain.lattice.geometry import Lattice
from tdtrain.training.architecture import Architecture
from tdtrain.training.parts import UserPart

FORMAT = 1
LOCK_WAIT_SECONDS = 2  # for the processes of a killed run to go


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record_file, self.config_file = self.path / "run.json", self.path / "config.yaml"
        self.arrays, self.weights = self.path / "task.npz", self.path / "model.safetensors"
        self.metrics, self.result_file = self.path / "metrics.csv", self.path / "result.json"
        self.checkpoint, self.scores = self.path / "checkpoints" / "last.ckpt", self.path / "scores.npz"
        self.figures, self.tables = self.path / "figures", self.path / "tables"

    @classmethod
    def finished(cls, path: str | Path) -> "RunFolder":
        folder = cls(path)
        if not folder.record_file.is_file():
            raise UsageError(f"{folder.path} is not a run folder: it has no {folder.record_file.name}.")
        if not folder.weights.is_file():
            raise UsageError(
                f"{folder.path} has no {folder.weights.name}, so its training has not finished. "
                "Run the same command again to resume it."
            )
        return folder

    def record(self) -> dict[str, Any]:
        return self._versioned(self.record_file)

    def result(self) -> dict[str, Any]:
        return self._versioned(self.result_file)

    def config(self) -> dict[str, Any]:
        with _reading(self.config_file):  # not through OmegaConf, which would resolve ${...}
            return dict(yaml.safe_load(self.config_file.read_bytes()))

    def read_weights(self) -> dict[str, Tensor]:
        with _reading(self.weights):
            return safetensors.torch.load_file(self.weights)

    def description(self) -> Description:
        stored = self.record()["description"]
        with _reading(self.arrays), np.load(self.arrays, allow_pickle=False) as file:
            arrays = {name.removeprefix("task/"): file[name] for name in file if name != "valid"}
            lattice = Lattice(**stored["lattice"], valid=file.get("valid"))
        scalings = {key: stored[key] and Scaling(*stored[key]) for key in ("input_scaling", "output_scaling")}
        return Description(**stored | scalings | {"lattice": lattice, "arrays": arrays})

    def architecture(self, trust_code: bool) -> Architecture:
        return Architecture(**self.record()["architecture"]).relocated(
            lambda part: self.trusted(part, trust_code)
        )

    def trusted(self, part: UserPart, trust_code: bool) -> UserPart:
        """The folder's copy of a user's class, if the caller has agreed to run it."""
        own = UserPart(self.path / "code" / part.file.name, part.name)
        if not trust_code:
            raise UsageError(
                f"This run uses its author's own code, {own}, and loading it would run that file.\n"
                "Read it, and if you trust it, add trust_code=true (in Python, trust_code=True)."
            )
        return own

    def begin(self, facts: dict[str, Any], description: Description, architecture: Architecture) -> None:
        """Write the record. `facts["task"]` is the task's name."""
        task = UserPart.parse(facts["task"])
        lattice = description.lattice
        stored = {field.name: getattr(description, field.name) for field in fields(description)}
        arrays = {f"task/{name}": array for name, array in stored.pop("arrays").items()}
        stored["lattice"] = {"shape": lattice.shape, "names": lattice.names, "time": lattice.time}
        record = {"format": FORMAT} | facts | {"task": str(task.stored()) if task else facts["task"]}
        record |= {"architecture": asdict(architecture.relocated(UserPart.stored)), "description": stored}
        write_json(self.record_file, record)
        write_arrays(self.arrays, arrays | ({} if lattice.is_dense else {"valid": lattice.mask.numpy()}))
        for part in filter(None, (task, *architecture.user_parts)):
            write_bytes(self.path / part.stored().file, part.source())

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.config_file, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def write_weights(self, weights: dict[str, Tensor]) -> None:
        write_bytes(self.weights, safetensors.torch.save(weights, {"tdtrain_format": str(FORMAT)}))

    def _versioned(self, file: Path) -> dict[str, Any]:
        with _reading(file):
            data = json.loads(file.read_bytes())
            version = int(data["format"])
        if version > FORMAT:
            raise UsageError(
                f"{file} has format {version}, and this tdtrain reads up to {FORMAT}. Upgrade tdtrain."
            )
        return data


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    write_bytes(path, buffer.getbuffer())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder against other processes. The system lets go when this one dies, however it dies."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    with (folder / ".lock").open("a") as file:
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not kept by forked workers
                break
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise UsageError(
                        f"Another live run is using {folder}. Wait for it, or change out=."
                    ) from None
                time.sleep(0.1)
        yield


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        KeyError,
        TypeError,
        EOFError,
        BadZipFile,
        yaml.YAMLError,
        safetensors.SafetensorError,
    ) as error:
        raise UsageError(
            f"{file} is damaged, or tdtrain did not write it: {str(error).splitlines()[0]}"
        ) from None
