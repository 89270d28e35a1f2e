"""A study: a comparison for each value of some keys, run from one queue."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tdtrain.comparison.session import Session, run_sessions
from tdtrain.comparison.study_report import STUDY_FILE, STUDY_FORMAT, Study, label, write_report
from tdtrain.config.keys import TARGET, flatten, is_placeholder, merge, plain, simplified, unflatten
from tdtrain.config.presets import PARTS
from tdtrain.config.request import section_of, task_arguments
from tdtrain.config.targets import is_target, require_trust, targets_in
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.files import write_json
from tdtrain.runs.folder import locked, read_versioned

MOST_SETTINGS = 1000
SHARED_ONLY = ("out", "jobs", "launcher", "slurm")
Setting = dict[str, Any]
"""Dotted keys and their values."""


def run_study(out: Path, sweep: Any, keywords: dict[str, Any]) -> Study:
    """`keywords` are all those of `compare`. Without `sweep`, the study in `out` goes on."""
    _refuse_foreign(out)
    stored = read_versioned(out / STUDY_FILE, STUDY_FORMAT) if (out / STUDY_FILE).exists() else {}
    known: list[Setting] = stored.get("settings", [])
    settings = [known[index] for index in stored["shown"]] if sweep is None else _settings(sweep)
    names = [_names(each) for each in settings]
    if known and known[0].keys() != names[0].keys():
        raise UsageError(
            f"{out} holds a study of {', '.join(known[0])}. Sweep the same keys, or change out=."
        )
    if len({repr(each) for each in names}) < len(names):
        raise UsageError("Two settings of the sweep are the same. Objects go by their class, so sweep a key.")
    known = known + [each for each in names if each not in known]
    given = _as_keys({key: each for key, each in keywords.items() if each is not None})
    shared = _restored(stored.get("shared", {}), given, settings if sweep is None else [])
    sessions = []
    for setting, name in zip(settings, names, strict=True):
        own = _as_keys({key: each for key, each in setting.items() if "." not in key})
        own = merge(own, unflatten({key: each for key, each in setting.items() if "." in key}))
        chosen = {group: _without_choice(shared.get(group)) for group in setting.keys() & {*PARTS}}
        own = merge(shared | chosen, own)
        sessions.append(Session(out / str(known.index(name)), own, label(name)))
    with locked(out):
        record = {"format": STUDY_FORMAT, "settings": known, "shown": [known.index(each) for each in names]}
        lasting = {key: each for key, each in shared.items() if key not in SHARED_ONLY}
        save = partial(write_json, out / STUDY_FILE, record | {"shared": plain(lasting)})
        run_sessions(sessions, out, when_planned=save)
        write_report(study := Study(out))
    return study


def _settings(sweep: Any) -> list[Setting]:
    """From each key's values, or from a list of the combinations."""
    if isinstance(sweep, Mapping):
        values = {
            key: simplified(each.tolist() if hasattr(each, "tolist") else each) for key, each in sweep.items()
        }
        for key, each in values.items():
            if not isinstance(each, list | tuple) or not each:
                raise UsageError(f"sweep needs a list of values for {key}, not {each!r}.")
        combinations = itertools.islice(itertools.product(*values.values()), MOST_SETTINGS + 1)
        sweep = [dict(zip(values, each, strict=True)) for each in combinations]
    if not (
        isinstance(sweep, Sequence) and sweep and all(isinstance(each, Mapping) and each for each in sweep)
    ):
        raise UsageError('Write a sweep as {"task.occupancy": [1, 0.5]}, or as a list of such settings.')
    if len(sweep) > MOST_SETTINGS:
        raise UsageError(f"A study has at most {MOST_SETTINGS:,} settings.")
    if any(each.keys() != sweep[0].keys() for each in sweep):
        raise UsageError("Each setting of a sweep must have the same keys.")
    for key in sweep[0]:
        if key.partition(".")[0] in SHARED_ONLY:
            raise UsageError(f"{key} belongs to the whole study, and cannot be swept.")
    return [simplified(dict(each)) for each in sweep]


def _names(setting: Setting) -> Setting:
    return {key: plain(each) for key, each in setting.items()}


def _as_keys(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """With each part as a dict, so that a setting can change one of its keys."""
    keys = {key: simplified(each) for key, each in keywords.items()}
    for group in keys.keys() & {*PARTS, "trainer"}:
        if isinstance(task := keys[group], Task):
            keys[group] = {TARGET: type(task)} | task_arguments(task)
        keys[group] = section_of(keys[group])
    return keys


def _without_choice(section: Any) -> dict[str, Any]:
    return {key: each for key, each in (section or {}).items() if key not in ("name", TARGET)}


def _restored(stored: dict[str, Any], given: dict[str, Any], settings: list[Setting]) -> dict[str, Any]:
    """The keys that the study began with, for a comparison that has not begun and so has none of its own."""
    replaced = {"candidates", "callbacks", "metrics", "logger"} & given.keys()
    stored = {key: each for key, each in stored.items() if key not in {*replaced, "trust_code"}}
    kept = {key: each for key, each in flatten(stored).items() if key not in flatten(given)}
    for key, value in [*kept.items(), *(item for each in settings for item in each.items())]:
        if is_placeholder(value):
            raise UsageError(
                f"{key.removesuffix(f'.{TARGET}')} was an object in Python, {value}. Give it again."
            )
        is_data = key.startswith(("task.", "logger.")) and key != "task.name" and not key.endswith(TARGET)
        code = targets_in(value) if is_data else [each for each in _texts(value) if is_target(each)]
        require_trust(code, given.get("trust_code", False))
    return merge(stored, given)


def _texts(value: Any) -> list[str]:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] if isinstance(value, str) else [text for each in inner for text in _texts(each)]


def _refuse_foreign(out: Path) -> None:
    if not (out / STUDY_FILE).exists():
        for name in ("study.csv", "report.html", "figures", "tables", "plan.json", "run.json"):
            if (out / name).exists():
                raise UsageError(f"out={out} is not a study folder, and it holds {name}. Choose another.")
