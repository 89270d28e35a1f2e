"""A finished run's task, on its own data or on other data that is fair to test on."""

from typing import Any

from tdtrain.config.build import task_class, task_options
from tdtrain.config.keys import is_object, is_placeholder, simplified
from tdtrain.config.request import absolute_paths
from tdtrain.config.schema import Config
from tdtrain.config.targets import is_target, require_trust, targets_in
from tdtrain.data.task import Task
from tdtrain.errors import UsageError, note
from tdtrain.runs.digests import data_digest, difference, object_digest
from tdtrain.runs.folder import RunFolder


class StoredTask:
    """`live` is the config with its objects, if this process trained the run."""

    def __init__(self, folder: RunFolder, trust_code: bool, live: Config | None) -> None:
        self.record, self.trained, self.trust_code = folder.record(), folder.description(), trust_code
        self.spec = live.task.spec if live else folder.task(trust_code)
        self.factory, self.instance = task_class(self.spec), live and live._task
        # The factory may be a function.
        self.kind: type[Task] = self.factory if isinstance(self.factory, type) else Task
        self.stored = (live or Config.check(folder.config())).task.options

    def options_to_predict(self, changes: dict[str, Any]) -> dict[str, Any]:
        kept = {key: each for key, each in self.stored.items() if not _holds_data(each)}
        return task_options(self.factory, kept | absolute_paths(simplified(changes)), whole=False)

    def to_evaluate(self, changes: dict[str, Any]) -> Task:
        if self.instance and not changes:
            return self.instance.as_trained(self.trained)
        changes = absolute_paths(simplified(changes))
        kept = {key: each for key, each in self.stored.items() if key not in changes}
        if any(key.endswith("path") or _holds_data(each) for key, each in changes.items()):
            kept = {key: each for key, each in kept.items() if not _holds_data(each)}
        else:
            self._require_same_data(kept)
        require_trust(targets_in(kept), self.trust_code)
        options = kept | changes
        if (
            changes.get("test_path")
            and not self._differs("path", changes["test_path"])
            and "task.path" in self.record["digests"]
        ):
            note(f"task.test_path={changes['test_path']} is the data that the run was trained on.")
        objects = {f"task.{key}": object_digest(each) for key, each in options.items() if is_object(each)}
        is_own_data = bool(objects) and objects.items() <= self.record["digests"].items()
        if "test_path" in self.stored:  # its splits are cut by a shuffle
            is_new_file = "test_path" not in changes and self._differs("path", changes.get("path"))
            if is_new_file:  # all of a file that the run never saw is fair to test on
                options |= {"test_path": options["path"], "path": self.stored["path"]}
            if not options.get("test_path") and (is_own_data or not objects):
                self._require_same_split(changes)
        options = task_options(self.factory, options, whole=False)
        as_trained = is_own_data or self.kind is Task
        if as_trained:
            task = self.factory(**options).as_trained(self.trained)
        else:
            task = self.kind.for_evaluation(self.trained, **options)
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

    def _differs(self, key: str, value: Any) -> bool:
        if not (digest := data_digest(self.spec, key := f"task.{key}", value)):
            return False
        return key not in self.record["digests"] or bool(difference(self.record, key, value, digest))

    def _require_same_data(self, options: dict[str, Any]) -> None:
        for key, value in options.items():
            if f"task.{key}" not in self.record["digests"] or not self._differs(key, value):
                continue
            if "test_path" in options or is_target(self.spec):
                raise UsageError(
                    f"The data at task.{key}={value} changed after training, so its test split may hold "
                    "samples that were trained on. Restore it, or name the data to score."
                )
            note(f"{value} changed after training, so these are not the run's own test scores.")

    def _require_same_split(self, changes: dict[str, Any]) -> None:
        for key in {"split", "seed"} & changes.keys():
            if changes[key] != self.stored.get(key):
                raise UsageError(
                    f"task.{key} would cut the samples anew, and so test on some that were trained on. "
                    "To score other data, give task.test_path."
                )


def _holds_data(value: Any) -> bool:
    return is_placeholder(value) or is_object(value) or bool(targets_in(value))
