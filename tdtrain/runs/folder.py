"""The run folder: where things are, and the record from which a model is rebuilt."""

import errno
import fcntl
import io
import json
import pickle
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import cloudpickle
import numpy as np
import safetensors
import safetensors.torch
import yaml
from torch import Tensor

from tdtrain.config.architecture import Architecture
from tdtrain.config.keys import TARGET, flatten, is_object, is_placeholder, plain
from tdtrain.config.schema import Config
from tdtrain.config.targets import FileTarget, is_target, require_trust, targets_in
from tdtrain.data.description import Description
from tdtrain.errors import UsageError, note
from tdtrain.files import write_bytes, write_json, write_text
from tdtrain.runs.migrate import FORMAT, pickles
from tdtrain.runs.migrate import run as migration

RESULT_FORMAT = 1
LOCK_WAIT_SECONDS = 2  # for the processes of a killed run to go
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without flock, or NFS without lockd


class RunFolder:
    """What it reads is in today's format, whichever release wrote it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record_file, self.config_file = self.path / "run.json", self.path / "config.yaml"
        self.arrays, self.weights = self.path / "task.npz", self.path / "model.safetensors"
        self.metrics, self.result_file = self.path / "metrics.csv", self.path / "result.json"
        self.checkpoint, self.scores = self.path / "checkpoints" / "last.ckpt", self.path / "scores.npz"
        self.figures, self.tables = self.path / "figures", self.path / "tables"
        self.code, self.earlier = self.path / "code", self.path / "earlier"
        self.refit, self.module_weights = self.path / "refit", self.path / "module.safetensors"

    @property
    def parts(self) -> list[Path]:
        """Each file and folder that a run may write."""
        return [part for part in vars(self).values() if part != self.path]

    @property
    def refit_folder(self) -> "RunFolder":
        """It has the weights, description and checkpoint of a second training, on all the data."""
        folder = RunFolder(self.refit)
        folder.config_file = self.config_file
        return folder

    @property
    def has_work(self) -> bool:
        """A run that died before its first checkpoint has none, and starts again."""
        return self.record_file.is_file() and (self.result_file.exists() or self.checkpoint.exists())

    def record(self) -> dict[str, Any]:
        record = self._stored_record()
        if not self._is_outdated:
            return record
        keys = _read_yaml(migration.original(self.config_file)) if self.config_file.exists() else {}
        with reading(self.record_file):
            return migration.upgraded_record(record, keys)

    def result(self) -> dict[str, Any]:
        self._require_finished(self.result_file)
        return read_versioned(self.result_file, RESULT_FORMAT)

    def config(self) -> dict[str, Any]:
        keys = self._upgraded()[0] if self._is_outdated else _read_yaml(self.config_file)
        with reading(self.config_file):
            return Config.check(keys).plain()

    def read_weights(self, file: Path | None = None) -> dict[str, Tensor]:
        self._require_finished(file := file or self.weights)
        with reading(file):
            return safetensors.torch.load_file(file)

    def description(self) -> Description:
        if self._stored_record()["description"] is None:
            raise UsageError(f"{self.path} trained a module on its own data, and knows no lattice.")
        return self._upgraded()[1] if self._is_outdated else self._stored_description(self.arrays)

    def architecture(self, trust_code: bool) -> Architecture:
        if (fields := self.record()["architecture"]) is None:
            raise UsageError(f"{self.path} trained a module that has its own network. Give that as module=.")
        stored = Architecture(**fields)
        if _holds_object(vars(stored)):
            fields = self._unpickled("model", trust_code)
            written = {key: value for key, value in stored.options.items() if not _holds_object({key: value})}
            return Architecture(**fields | {"options": fields["options"] | written})  # those are migrated
        architecture = stored.with_parts(self._own_copy)
        require_trust(architecture.targets, trust_code)
        return architecture

    def task(self, trust_code: bool) -> Any:
        """The task's name, target or class."""
        if is_placeholder(spec := self._own_copy(self.record()["task"])):
            return self._unpickled("task", trust_code)
        require_trust([spec] if is_target(spec) else [], trust_code)
        return spec

    def module(self, trust_code: bool) -> dict[str, Any]:
        """The `module` section: the user's LightningModule and its arguments."""
        section = self.record()["module"]
        if _holds_object(section):
            return self._unpickled("module", trust_code)
        require_trust(targets_in(section), trust_code)
        return section | {TARGET: self._own_copy(section[TARGET])}

    def begin(
        self,
        facts: dict[str, Any],
        config: Config,
        description: Description | None,
        architecture: Architecture | None,
    ) -> None:
        """Write the record, and keep the user's files and objects that loading the run will need."""

        def copy_of(spec: Any) -> Any:
            return str(file.stored()) if (file := FileTarget.parse(spec)) else spec

        task, module = config.task.spec, config.module and config.module.values()
        values, arrays = description.stored() if description else (None, {})
        parts = {
            "task": plain(copy_of(task)),
            "architecture": architecture and plain(vars(architecture.with_parts(copy_of))),
            "module": module and plain(module | {TARGET: copy_of(module[TARGET])}),
        }
        write_json(self.record_file, {"format": FORMAT} | facts | parts | {"description": values})
        write_arrays(self.arrays, arrays)
        named = [task, *(architecture.targets if architecture else ()), *targets_in(module)]
        for file in filter(None, map(FileTarget.parse, named)):
            write_bytes(self.path / file.stored().file, file.source())
        objects = {"task": task, "model": architecture and vars(architecture), "module": module}
        for name, value in objects.items():
            try:
                if is_object(value):
                    write_bytes(self.code / f"{name}.pkl", cloudpickle.dumps(value))
            except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                note(f"The {name} cannot be pickled ({error}), so opening the run will need it again.")

    def write_config(self, config: Config) -> None:
        self._rewrite()
        _write_yaml(self.config_file, config.plain())

    def write_description(self, description: Description) -> None:
        values, arrays = description.stored()
        record = self.record() if self.record_file.exists() else {"format": FORMAT}
        write_arrays(self.arrays, arrays)
        write_json(self.record_file, record | {"description": values})

    def amend(self, facts: dict[str, Any]) -> None:
        self._rewrite()
        write_json(self.record_file, self.record() | facts)

    def write_weights(self, weights: dict[str, Tensor], file: Path | None = None) -> None:
        write_bytes(file or self.weights, safetensors.torch.save(weights, {"tdtrain_format": "1"}))

    @property
    def _is_outdated(self) -> bool:
        return bool(self._stored_record()["format"] < FORMAT)

    def _stored_record(self) -> dict[str, Any]:
        if not self.record_file.is_file():
            raise UsageError(f"{self.path} is not a run folder: it has no {self.record_file.name}.")
        return read_versioned(self.record_file, FORMAT)

    def _stored_description(self, arrays: Path) -> Description:
        with reading(self.record_file):
            return Description.restore(self._stored_record()["description"], read_arrays(arrays))

    def _upgraded(self) -> tuple[dict[str, Any], Description]:
        keys = _read_yaml(migration.original(self.config_file))
        description = self._stored_description(migration.original(self.arrays))
        with reading(self.config_file):
            return migration.upgraded_settings(self._stored_record(), keys, description)

    def _rewrite(self) -> None:
        """In today's format, before anything is added. A kill at any point leaves the same run."""
        if not self._is_outdated:
            return
        if (refit := self.refit_folder).record_file.exists() and refit._is_outdated:
            with migration.rewriting(refit.arrays):
                refit.write_description(refit.description())
        with migration.rewriting(self.config_file, self.arrays):
            _write_yaml(self.config_file, self.config())
            self.write_description(self.description())

    def _own_copy(self, spec: Any) -> Any:
        file = FileTarget.parse(spec)
        return str(FileTarget(self.code / file.file.name, file.name)) if file else spec

    def _unpickled(self, name: str, trust_code: bool) -> Any:
        file = self.code / f"{name}.pkl"
        advice = " Or build the model yourself: tdtrain.Run(path, model=MyNet())." if name == "model" else ""
        try:
            require_trust([str(file)], trust_code)
            return pickles.loads(file.read_bytes())
        except UsageError as error:
            raise UsageError(f"{error}{advice}") from None
        except Exception as error:  # unpickling runs the user's code
            raise UsageError(
                f"The run's {name} was an object, and {file} cannot be loaded: {error}.{advice}"
            ) from error

    def _require_finished(self, file: Path) -> None:
        if not file.is_file():
            raise UsageError(
                f"{self.path} has no {file.name}, so its training has not finished. "
                "Run the same command again to resume it."
            )


def read_versioned(file: Path, newest: int) -> dict[str, Any]:
    with reading(file):
        data = json.loads(file.read_bytes())
        version = int(data["format"])
    if version > newest:
        raise UsageError(
            f"{file} has format {version}, and this tdtrain reads up to {newest}. Upgrade tdtrain."
        )
    return data


def _holds_object(section: dict[str, Any]) -> bool:
    return any(map(is_placeholder, flatten(section).values()))


def _read_yaml(file: Path) -> Any:
    with reading(file):  # not through OmegaConf, which would resolve ${...}
        return yaml.safe_load(file.read_bytes())


def _write_yaml(file: Path, values: dict[str, Any]) -> None:
    write_text(file, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
        return dict(file)


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    write_bytes(path, buffer.getbuffer())


@contextmanager
def locked(folder: Path, name: str = ".lock", seconds: float = LOCK_WAIT_SECONDS) -> Iterator[bool]:
    """Hold a folder against other processes. The system lets go when this one dies, however it dies.

    Yields whether the filesystem has locks. The run goes on without them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    deadline, held = time.monotonic() + seconds, None
    with (folder / name).open("a") as file:
        while held is None:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not kept by forked workers
                held = True
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise UsageError(
                        f"Another live run is using {folder}. Wait for it, or change out=."
                    ) from None
                time.sleep(0.1)
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                note(f"The filesystem of {folder} has no locks. Take care to start only one run in it.")
                held = False
        yield held


@contextmanager
def reading(file: Path) -> Iterator[None]:
    damaged = (ValueError, KeyError, TypeError, AttributeError, EOFError, BadZipFile, zlib.error)
    try:
        yield
    except (*damaged, yaml.YAMLError, safetensors.SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"{file} is damaged, or tdtrain did not write it: {reason}") from None
