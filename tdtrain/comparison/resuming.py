"""Going on with a comparison or a study, with the settings that it began with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdtrain.comparison.folder import ComparisonFolder, Plan
from tdtrain.comparison.planning import USUAL, Options
from tdtrain.comparison.starts import with_shared_test
from tdtrain.config.candidates import CANDIDATE_KEYS, SIDES, Candidate, chooses_parts, line_up, shared_keys
from tdtrain.config.keys import TARGET, flatten, is_placeholder, merge, simplified, unflatten
from tdtrain.config.request import identity
from tdtrain.config.schema import Config, naming_keys
from tdtrain.config.targets import is_target, require_trust, targets_in
from tdtrain.errors import UsageError
from tdtrain.runs.digests import config_digests
from tdtrain.runs.folder import RunFolder
from tdtrain.runs.resume import continued, differences, refuse_changes
from tdtrain.runs.transfer import new_config, with_task_keys

VARIED = ("seed", "optim.lr")
"""A run's folder is named after these, so other values only add runs."""


def options_of(out: Path, given: dict[str, Any], plan: Plan | None, given_lr: float | None) -> Options:
    """`given` are the keys of `compare` itself."""
    stored = {key: plan.settings[key] for key in ("match", "budget", "seeds", "lrs")} if plan else {}
    if plan and given_lr not in (None, plan.settings["optim.lr"]):
        del stored["lrs"]
    with naming_keys(given):
        options = Options.model_validate(merge(stored, simplified(given)))
    if options.slurm and options.launcher != "slurm":
        raise UsageError(f"slurm.{next(iter(options.slurm))} has no effect without launcher=slurm.")
    if plan:
        old, new = (
            flatten(one.model_dump(include={"match", "budget"})) for one in (Options(**stored), options)
        )
        changes = {key: f"{key} was {old[key]}, and is now {new[key]}" for key in new if old[key] != new[key]}
        refuse_changes(out, "a comparison", changes)
    return options


def candidates_of(candidates: Any, keywords: dict[str, Any], plan: Plan | None) -> dict[str, Candidate]:
    if plan is None:
        return line_up(candidates, keywords, USUAL)
    trust_code = bool(keywords.get("trust_code"))
    require_restorable(plan.shared, shared_keys(keywords), trust_code)
    if candidates is None and not chooses_parts(keywords):
        for keys in plan.candidates.values():
            require_restorable(keys if isinstance(keys, dict) else {"candidates": keys}, {}, trust_code)
        candidates = plan.candidates
    return line_up(candidates, keywords, USUAL, plan.shared, begun=plan.sizings)


def candidate_configs(
    folder: ComparisonFolder, plan: Plan | None, requests: Mapping[str, Candidate]
) -> dict[str, Config]:
    """A candidate that has left work keeps its own settings, and a new one takes those that all share."""
    if plan is None:
        return with_shared_test({name: _new_config(request) for name, request in requests.items()})
    configs, changes = {}, dict[str, str]()
    for name, request in requests.items():
        # Another's `init_from` may have set keys of the task.
        begun = name if name in plan.sizings else min(plan.sizings, key=lambda other: _starts(folder, other))
        is_new_start = name != begun and "init_from" in request.own
        run = folder.work_of(begun)[0]
        as_new = new_config(request) if is_new_start else request.config(allow_missing=True)
        stored, record = _as_planned(run.config(), plan, begun), run.record()
        if name != begun:
            stored = _with_own_parts(stored, as_new)
            record["digests"] = {
                key: old for key, old in record["digests"].items() if not key.startswith(SIDES)
            }
        config = continued(request, stored)
        if config.trainer.precision == "auto":
            config = config.changed(trainer={"precision": stored["trainer"]["precision"]})
        if name != begun:
            config._automatic = frozenset(
                key for key in as_new._automatic | as_new._open if key.startswith(SIDES)
            )
        changes |= differences(stored, record, config, config_digests(config))
        if is_new_start and config.uses("task"):
            config = with_task_keys(
                config, request, RunFolder(str(config.init_from)).description().inherited_keys
            )
        configs[name] = config
    refuse_changes(
        folder.path, "a comparison", {key: why for key, why in changes.items() if key not in VARIED}
    )
    return configs


def _new_config(request: Candidate) -> Config:
    if "init_from" not in request.own:
        return request.config()
    config = request.config(allow_missing=True)
    if config.uses("task") and identity("task", request.given.get("task")) is None:
        raise UsageError("Name the task with task=. A candidate's init_from brings only its model.")
    return new_config(request)


def _starts(folder: ComparisonFolder, candidate: str) -> bool:
    return bool(folder.work_of(candidate)[0].config()["init_from"])


def require_restorable(stored: Mapping[str, Any], given: Mapping[str, Any], trust_code: bool) -> None:
    """Stored keys that are not given again must hold no object, and name no code unless it is trusted."""
    for key, value in flatten(stored).items():
        if key in flatten(given):
            continue
        if any(map(is_placeholder, _texts(value))):
            raise UsageError(
                f"{key.removesuffix(f'.{TARGET}')} was an object in Python, {value}. Give it again."
            )
        is_data = key.startswith(("task.", "test.", "logger.", "module.", "datamodule.", "unseen_by"))
        is_data = is_data or key.rpartition(".")[2] == "init_from"
        is_data = is_data and key != "task.name" and not key.endswith(TARGET)
        require_trust(targets_in(value) if is_data else list(filter(is_target, _texts(value))), trust_code)


def _texts(value: Any) -> list[str]:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] if isinstance(value, str) else [text for part in inner for text in _texts(part)]


def _as_planned(stored: dict[str, Any], plan: Plan, name: str) -> dict[str, Any]:
    """A run's config, without what the comparison did to it."""
    varied = {key: plan.settings[key] for key in VARIED if stored[key.partition(".")[0]] is not None}
    stored = merge(stored, unflatten(plan.sizings[name].settings | varied))
    if stored["logger"].get("kind") == "wandb":
        stored["logger"]["name"] = None
        stored["logger"]["config"].pop("candidate", None)
    return stored


def _with_own_parts(stored: dict[str, Any], config: Config) -> dict[str, Any]:
    """Another candidate's config, for this one."""
    own = config.plain()
    used_by_one = [key for key in ("optim", "scheduler") if None in (stored[key], own[key])]
    return stored | {key: own[key] for key in (*CANDIDATE_KEYS, *used_by_one)}
