"""A finished run's task, on its own data or on other data that is fair to test on."""

from typing import Any

from tdtrain.config.architecture import Architecture
from tdtrain.config.build import task_class, task_options
from tdtrain.config.keys import is_object, is_placeholder, simplified
from tdtrain.config.request import absolute_paths
from tdtrain.config.schema import Config
from tdtrain.config.targets import is_target, require_trust, targets_in
from tdtrain.data.pretraining import MaskedTask
from tdtrain.data.task import Task
from tdtrain.errors import UsageError, note
from tdtrain.runs.digests import data_digest, difference, object_digest
from tdtrain.runs.folder import RunFolder


class StoredTask:
    """`live` is the config with its objects, if this process trained the run."""

    def __init__(self, folder: RunFolder, trust_code: bool, live: Config | None) -> None:
        self.record, self.trained, self.trust_code = folder.record(), folder.description(), trust_code
        self.architecture = self.record["architecture"] and Architecture(**self.record["architecture"])
        self.spec = live.task.spec if live else folder.task(trust_code)
        self.factory, self.instance = task_class(self.spec), live and live._task
        # The factory may be a function.
        self.kind: type[Task] = self.factory if isinstance(self.factory, type) else Task
        self.stored = (live or Config.check(folder.config())).task.options

    def options_to_predict(self, changes: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in self.stored.items() if not _holds_data(value)}
        return task_options(self.factory, kept | absolute_paths(simplified(changes)), whole=False)

    def to_evaluate(self, changes: dict[str, Any]) -> Task:
        """For a run of `pretrain`, the task of restoring the inputs."""
        task = self.with_all_inputs(changes)
        masking = self.architecture and self.architecture.masking(task.description)
        return MaskedTask(task, masking) if masking else task

    def with_all_inputs(self, changes: dict[str, Any]) -> Task:
        if self.instance and not changes:
            was_pretraining = self.architecture and self.architecture.pretrain
            return (self.instance.for_pretraining() if was_pretraining else self.instance).as_trained(
                self.trained
            )
        changes = absolute_paths(simplified(changes))
        kept = {key: value for key, value in self.stored.items() if key not in changes}
        if any(_names_data(key, value) for key, value in changes.items()):
            kept = {key: value for key, value in kept.items() if not _holds_data(value)}
        else:
            self._require_same_data(kept)
        require_trust(targets_in(kept), self.trust_code)
        objects = {key: value for key, value in (kept | changes).items() if is_object(value)}
        given_data = objects | {key: value for key, value in changes.items() if _names_data(key, value)}
        origins = {key: self._origin(key, value) for key, value in given_data.items()}
        stored = {key: value for key, value in self.stored.items() if key in kept | changes}
        options = task_options(self.factory, self.kind.evaluation_keys(stored, changes, origins), whole=False)
        if self.kind is Task or (objects and all(key == origin for key, origin in origins.items())):
            task = self.factory(**options).as_trained(self.trained)
        else:
            task = self.kind.for_evaluation(self.trained, **options)
        if not (self.architecture and self.architecture.pretrain):
            task.require_targets()
        given, trained = task.description, self.trained
        if (given.d_input, given.d_output, given.pooled) != (
            trained.d_input,
            trained.d_output,
            trained.pooled,
        ):
            raise UsageError(
                f"The run maps {trained.d_input} channels to {trained.d_output}, "
                f"and this data needs {given.d_input} to {given.d_output}."
            )
        return task

    def _origin(self, key: str, value: Any) -> str | None:
        """The key under which the run had the same data, if it had."""
        digest = object_digest(value) if is_object(value) else data_digest(self.spec, f"task.{key}", value)
        if not digest:  # such as a hub id
            return key if value == self.stored.get(key) else None
        recorded = [name for name in (key, *self.stored) if f"task.{name}" in self.record["digests"]]
        same = (name for name in recorded if not difference(self.record, f"task.{name}", value, digest))
        return next(same, None)

    def _require_same_data(self, options: dict[str, Any]) -> None:
        for key, value in options.items():
            is_file = f"task.{key}" in self.record["digests"] and not is_object(value)
            if not is_file or self._origin(key, value) == key:
                continue
            if self.kind.cuts_samples or is_target(self.spec):
                raise UsageError(
                    f"The data at task.{key}={value} changed after training, so its test split may hold "
                    "samples that were trained on. Restore it, or name the data to score."
                )
            note(f"{value} changed after training, so these are not the run's own test scores.")


def _names_data(key: str, value: Any) -> bool:
    return value is not None and (key.endswith("path") or _holds_data(value))


def _holds_data(value: Any) -> bool:
    return is_placeholder(value) or is_object(value) or bool(targets_in(value))
