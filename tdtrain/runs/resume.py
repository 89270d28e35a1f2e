"""Whether a call starts the run in its folder, continues it, extends it or only reports it."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from tdtrain.config.devices import process_count, resolve_devices
from tdtrain.config.keys import AUTO, TARGET, flatten, is_placeholder
from tdtrain.config.request import Request
from tdtrain.config.schema import HARDWARE, Config
from tdtrain.config.targets import is_target, locate, parameters_of, require_trust, targets_in
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError, note
from tdtrain.runs.digests import difference
from tdtrain.runs.folder import RunFolder
from tdtrain.terminal import say

Status = Literal["new", "unfinished", "finished", "extended"]

_FREE_IN_TRAINER = "log_every_n_steps enable_progress_bar enable_model_summary deterministic benchmark tf32"
FREE = (
    *(
        "out",
        "num_workers",
        "compile",
        "check_memory",
        "trust_code",
        "checkpoint",
        "logger",
        "callbacks",
        "metrics",
    ),
    *("model.checkpoint", "model.chunk", "trainer.detect_anomaly", "trainer.profiler", "trainer.callbacks"),
    *(f"trainer.{key}" for key in (*HARDWARE, *_FREE_IN_TRAINER.split(), "logger", "default_root_dir")),
)
"""What may change between attempts, because it does not alter the steps."""
LENGTHS = ("trainer.max_steps", "trainer.max_epochs")
CODE = ("model.name", "model.composition", "model.mixers", "mixer.name", "task.name")


def continued(request: Request, stored: dict[str, Any]) -> Config:
    """The stored settings, with the keys that were given. It runs on this machine's hardware."""
    given = flatten(request.given)
    usual = request.config(allow_missing=True).trainer
    here = {key: getattr(usual, key) for key in HARDWARE}
    before = {"devices": stored["trainer"]["devices"]}
    if "strategy" not in request.given.get("trainer", {}) and isinstance(stored["trainer"]["strategy"], str):
        before |= {} if is_placeholder(name := stored["trainer"]["strategy"]) else {"strategy": name}
    as_before = usual.model_copy(update=before)
    parts = stored["trainer"].get("lattice_parallel", 1)
    if process_count(usual if "trainer.devices" in given else as_before) % parts == 0:
        before["lattice_parallel"] = parts
    with suppress(UsageError):  # as many processes as before, where that is possible
        is_alone = stored["trainer"]["num_nodes"] == 1 and not DistInfo.detect().launcher
        if (
            is_alone
            and resolve_devices(as_before, DistInfo()).accelerator == stored["trainer"]["accelerator"]
        ):
            here |= before
    stored = stored | {"trust_code": False, "trainer": stored["trainer"] | here}
    for key in ("callbacks", "metrics"):
        lost = [
            name
            for name, part in stored[key].items()
            if _has_objects(part) and name not in request.given.get(key, {})
        ]
        stored[key] = {name: part for name, part in stored[key].items() if name not in lost}
        if lost:
            note(f"The run goes on without these {key}, which were objects: {', '.join(lost)}.")
    if _has_objects(stored["logger"]):
        stored["logger"] = {"kind": "csv"}
    config = request.continuing(stored)
    for key, value in flatten(config.values()).items():
        if key not in given and value is not None:
            if is_placeholder(value):
                raise UsageError(
                    f"{key.removesuffix(f'.{TARGET}')} was an object in Python, {value}. Give it again."
                )
            names = (value if isinstance(value, list) else [value]) if _names_code(key) else []
            require_trust([*filter(is_target, names), *targets_in(value)], config.trust_code)
    return config


def _names_code(key: str) -> bool:
    return key.endswith(TARGET) or key.startswith(CODE)


def say_kept_settings(request: Request, config: Config) -> None:
    """Name the stored settings that are not given, and are not what a new run would have either."""
    usual, own = flatten(request.config(allow_missing=True).shown()), flatten(config.plain())
    kept = [
        f"{key}={own[key]}"
        for key in own
        if usual.get(key) not in (own[key], AUTO) and not _is_free(key) and key not in config._given
    ]
    if kept and not config.init_from:
        say(f"It keeps its own settings: {', '.join(kept[:8])}{', …' if len(kept) > 8 else ''}")


def run_status(folder: RunFolder, config: Config, digests: dict[str, str]) -> Status:
    """Refuses a folder that holds another run, or files that a new run would replace."""
    if not folder.has_work:
        _require_room(folder, config)
        return "new"
    stored, record = folder.config(), folder.record()
    changes = differences(stored, record, config, digests)
    finished = folder.result_file.exists()
    if changes and changes.keys() <= set(LENGTHS) and (finished or _kept(folder, stored).exists()):
        _require_extendable(folder, stored, config, changes)
        return "extended"
    refuse_changes(folder.path, "a run", changes, " To build on its weights, use init_from=.")
    return "finished" if finished else "unfinished"


def differences(
    stored: dict[str, Any], record: dict[str, Any], config: Config, digests: Mapping[str, str]
) -> dict[str, str]:
    """By key, each change that would alter the result."""
    old, new, changes = flatten(stored), flatten(config.plain()), {}
    live = flatten(config.values())
    for key in sorted(old | new, key=lambda key: not key.endswith((".name", TARGET))):
        if _is_free(key) or (key == "experiment" and not old[key]):
            continue
        if key in record["digests"] and key in digests:
            if why := difference(record, key, live.get(key), digests[key]):
                changes[key] = why
        elif old.get(key) != new.get(key):
            changes[key] = f"{key} was {old.get(key)}, and is now {new.get(key)}"
    return changes


def refuse_changes(path: Path, what: str, changes: Mapping[str, str], advice: str = "") -> None:
    if changes:
        more = [f"and {len(changes) - 5} more"] if len(changes) > 5 else []
        lines = "".join(f"  {line}\n" for line in [*list(changes.values())[:5], *more])
        raise UsageError(
            f"{path} holds {what} with other settings:\n{lines}"
            f"Restore them or leave them out to continue it, or choose another out=.{advice}"
        )


def keep_result(folder: RunFolder) -> None:
    """Before a finished run goes on, copy it to a run folder of its own under `earlier/`."""
    kept = _kept(folder, folder.config())
    if not kept.exists():
        partial = kept.with_name(f".{kept.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        for part in {*folder.parts} - {folder.earlier, folder.checkpoint}:
            if part.is_dir():
                shutil.copytree(part, partial / part.name, dirs_exist_ok=True)
            elif part.exists():
                shutil.copy2(part, partial)
        partial.rename(kept)
    folder.result_file.unlink(missing_ok=True)
    shutil.rmtree(folder.refit, ignore_errors=True)


def _kept(folder: RunFolder, stored: dict[str, Any]) -> Path:
    steps, epochs = stored["trainer"]["max_steps"], stored["trainer"].get("max_epochs") or -1
    lengths = {"steps": steps, "epochs": epochs}
    return folder.earlier / "_".join(f"{unit}_{count}" for unit, count in lengths.items() if count >= 0)


def _require_extendable(
    folder: RunFolder, stored: dict[str, Any], config: Config, changes: dict[str, str]
) -> None:
    old, new = flatten(stored), flatten(config.plain())
    if not all(
        0 <= (old.get(key) or 0) < (new.get(key) or 0) and old.get(key) is not None for key in changes
    ):
        refuse_changes(folder.path, "a finished run", changes, " It can be extended, but not shortened.")
    if TARGET in (scheduler := config.scheduler.values()) and _ends_with_the_run(scheduler):
        raise UsageError(
            f"The scheduler of {folder.path} was laid out for its length, and cannot go on. "
            "To build on its weights, use init_from=."
        )
    if not folder.checkpoint.exists() and old["trainer.max_steps"]:
        raise UsageError(
            f"{folder.path} has no checkpoint to go on from. To build on its weights, use init_from=."
        )
    if folder.result_file.exists() and (result := folder.result()).get(
        "stopped_early", result["steps"] < old["trainer.max_steps"]
    ):
        raise UsageError(
            f"{folder.path} stopped early, at step {result['steps']}, so a later end would change nothing. "
            "To build on its weights, use init_from=."
        )


def _ends_with_the_run(scheduler: dict[str, Any]) -> bool:
    """Such as OneCycleLR, which refuses a further step, or a cosine that was given the run's steps."""
    found = locate(scheduler[TARGET])
    takes = parameters_of(found) if callable(found) else {}
    return (
        "total_steps" in takes
        or hasattr(found, "total_steps")
        or ("T_max" in takes and "T_max" not in scheduler)
    )


def _require_room(folder: RunFolder, config: Config) -> None:
    """A run that died before its first checkpoint may be replaced, but not the weights of one."""
    try:
        ours = "architecture" in folder.record()
    except UsageError as error:
        if "Upgrade" in str(error):
            raise
        ours = False
    for taken in filter(Path.exists, [folder.weights, folder.earlier] if ours else folder.parts):
        if not taken.is_dir() or any(taken.iterdir()):
            raise UsageError(
                f"out={folder.path} holds no run to continue, and {taken} would be lost. Choose another."
            )
    for key in ("path", "test_path"):
        if (
            isinstance(data := config.task.options.get(key), str)
            and Path(data).resolve() == folder.path.resolve()
        ):
            raise UsageError(
                f"out={folder.path} is the folder of task.{key}. Choose another, such as one inside it."
            )


def _has_objects(part: Any) -> bool:
    return isinstance(part, dict) and any(map(is_placeholder, flatten(part).values()))


def _is_free(key: str) -> bool:
    return f"{key}.".startswith(tuple(f"{free}." for free in FREE))
