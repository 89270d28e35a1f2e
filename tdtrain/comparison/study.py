"""A study: a comparison for each value of some keys, run from one queue."""

import itertools
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tdtrain.comparison.resuming import require_restorable
from tdtrain.comparison.retesting import TEST, require_testable
from tdtrain.comparison.session import Session, run_sessions
from tdtrain.comparison.study_report import STUDY_FILE, STUDY_FORMAT, Study, write_report
from tdtrain.config.candidates import CHOOSERS
from tdtrain.config.keys import TARGET, flatten, merge, plain, simplified, unflatten
from tdtrain.config.presets import OWN_CODE, PARTS, preset
from tdtrain.config.request import section_of, task_arguments
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.files import write_json
from tdtrain.runs.folder import locked, read_versioned

MOST_SETTINGS = 1000
SHARED_ONLY = ("out", "jobs", "launcher", "slurm")
SECTIONS = (*PARTS, *OWN_CODE, "trainer", "loss", "pretrain")
TRAINED = "trained"  # the comparisons whose runs several settings test
Setting = dict[str, Any]
"""Dotted keys and their values."""


def run_study(out: Path, sweep: Any, keywords: dict[str, Any]) -> Study:
    """`keywords` are all those of `compare`. Without `sweep`, the study in `out` goes on."""
    _refuse_foreign(out)
    if (
        sweep is None and not (out / STUDY_FILE).exists()
    ):  # keys of the test alone make a study of one setting
        sweep, keywords = [flatten({TEST: keywords[TEST]})], keywords | {TEST: None}
    stored = read_versioned(out / STUDY_FILE, STUDY_FORMAT) if (out / STUDY_FILE).exists() else {}
    known: dict[str, Setting] = {_identity(setting): setting for setting in stored.get("settings", [])}
    settings = [stored["settings"][index] for index in stored["shown"]] if sweep is None else _settings(sweep)
    if known and (keys := stored["settings"][0].keys()) != settings[0].keys():
        raise UsageError(f"{out} holds a study of {', '.join(keys)}. Sweep the same keys, or change out=.")
    if len(set(map(_identity, settings))) < len(settings):
        raise UsageError("Two settings of the sweep are the same. Objects go by their class, so sweep a key.")
    known |= {_identity(setting): plain(setting) for setting in settings}
    shown = [list(known).index(_identity(setting)) for setting in settings]
    given = _as_keys({key: value for key, value in keywords.items() if value is not None})
    shared = _restored(stored.get("shared", {}), given, settings if sweep is None else [])
    sessions, retests = dict[Path, Session](), []
    trainings = [_identity(_parted(setting)[0]) for setting in known.values()]
    for index, setting in zip(shown, settings, strict=True):
        trained, task_keys = _parted(setting)
        keys = _with_setting(shared, trained)
        task_keys = (keys.pop(TEST, None) or {}) | task_keys
        folder = out / TRAINED / str(trainings.index(trainings[index])) if task_keys else out / str(index)
        if folder not in sessions:
            sessions[folder] = Session(folder, keys, plain(trained))
        for config in sessions[folder].configs.values() if task_keys else ():
            require_testable(task_keys, config)
        retests += [partial(sessions[folder].retest, out / str(index), task_keys)] if task_keys else []
    with locked(out):
        lasting = plain({key: value for key, value in shared.items() if key not in SHARED_ONLY})
        record = {"format": STUDY_FORMAT, "settings": list(known.values()), "shown": shown, "shared": lasting}
        run_sessions([*sessions.values()], out, when_planned=partial(write_json, out / STUDY_FILE, record))
        for retest in retests:
            retest()
        write_report(study := Study(out))
    return study


def _settings(sweep: Any) -> list[Setting]:
    """From each key's values, or from a list of the combinations."""
    if isinstance(sweep, Mapping):
        lists = {key: given.tolist() if hasattr(given, "tolist") else given for key, given in sweep.items()}
        for key, values in (lists := simplified(lists)).items():
            if not isinstance(values, list | tuple) or not values:
                raise UsageError(f"sweep needs a list of values for {key}, not {values!r}.")
        combinations = itertools.islice(itertools.product(*lists.values()), MOST_SETTINGS + 1)
        sweep = [dict(zip(lists, values, strict=True)) for values in combinations]
    if not (isinstance(sweep, Sequence) and sweep and all(isinstance(one, Mapping) and one for one in sweep)):
        raise UsageError('Write a sweep as {"task.occupancy": [1, 0.5]}, or as a list of such settings.')
    if len(sweep) > MOST_SETTINGS:
        raise UsageError(f"A study has at most {MOST_SETTINGS:,} settings.")
    if any(setting.keys() != sweep[0].keys() for setting in sweep):
        raise UsageError("Each setting of a sweep must have the same keys.")
    for key in sweep[0]:
        if key.partition(".")[0] in SHARED_ONLY:
            raise UsageError(f"{key} belongs to the whole study, and cannot be swept.")
    return [simplified(dict(setting)) for setting in sweep]


def _parted(setting: Setting) -> tuple[Setting, dict[str, Any]]:
    """The keys for training, and those of the task for the test alone."""
    tested = unflatten({key: value for key, value in setting.items() if key.partition(".")[0] == TEST})
    if not isinstance(task_keys := tested.get(TEST, {}), dict):
        raise UsageError(f"{TEST} holds keys of the task, as in {TEST}.shape=[32,32].")
    return {key: value for key, value in setting.items() if key.partition(".")[0] != TEST}, task_keys


def with_preset(name: str, sweep: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A shipped study's sweep and keywords, under those that are given. A given key is no longer swept."""
    own, given = preset("study", name), _as_keys({k: v for k, v in keywords.items() if v is not None})
    fixed = {key.removesuffix(".name") for key in flatten(given)}
    swept = {key: values for key, values in own.pop("sweep").items() if key not in fixed}
    if isinstance(sweep, Mapping):
        sweep = swept | dict(sweep)
    elif sweep is not None:
        others = _settings(rest) if (rest := {k: v for k, v in swept.items() if k not in sweep[0]}) else [{}]
        sweep = [other | setting for other in others for setting in _settings(sweep)]
    kept = {key: value for key, value in _as_keys(own).items() if key != "candidates" or key not in given}
    return sweep or swept or None, merge(kept, given)


def _identity(setting: Setting) -> str:
    """In Python, 1, 1.0 and True are equal, and to Lightning they are not."""
    return json.dumps(plain(setting), sort_keys=True)


def _as_keys(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """With each part as a dict, so that a setting can change one of its keys."""
    keys = {key: simplified(value) for key, value in keywords.items()}
    for group in keys.keys() & {*SECTIONS}:
        if isinstance(task := keys[group], Task):
            keys[group] = {TARGET: type(task)} | task_arguments(task)
        keys[group] = None if keys[group] is None else section_of(keys[group])
    return keys


def _with_setting(shared: dict[str, Any], setting: Setting) -> dict[str, Any]:
    """What the setting chooses replaces a shared choice, and its other keys join the shared ones."""
    own = _as_keys({key: value for key, value in setting.items() if "." not in key})
    own = merge(own, unflatten({key: value for key, value in setting.items() if "." in key}))
    kept = {key: value for key, value in shared.items() if key != "candidates" or key not in setting}
    for group in kept.keys() & own.keys() & {*SECTIONS}:
        if not (own[group] or {}).keys().isdisjoint(CHOOSERS):
            kept[group] = {key: value for key, value in (kept[group] or {}).items() if key not in CHOOSERS}
    return merge(kept, own)


def _restored(stored: dict[str, Any], given: dict[str, Any], settings: list[Setting]) -> dict[str, Any]:
    """The keys that the study began with, for a comparison that has not begun and so has none of its own."""
    replaced = {"candidates", "callbacks", "metrics", "logger"} & given.keys()
    stored = {key: value for key, value in stored.items() if key not in {*replaced, "trust_code"}}
    trust_code = given.get("trust_code", False)
    require_restorable(stored, given, trust_code)
    for setting in settings:
        require_restorable(setting, {}, trust_code)
    return merge(stored, given)


def _refuse_foreign(out: Path) -> None:
    if not (out / STUDY_FILE).exists():
        for name in ("study.csv", "report.html", "figures", "tables", "plan.json", "run.json", TRAINED):
            if (out / name).exists():
                raise UsageError(f"out={out} is not a study folder, and it holds {name}. Choose another.")
