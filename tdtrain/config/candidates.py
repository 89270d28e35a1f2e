"""The models that `compare` and `cost` look at, each with the keys that would train it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tdtrain.config import presets
from tdtrain.config.keys import TARGET, is_whole_model, merge, unflatten
from tdtrain.config.request import Request, identity, takes
from tdtrain.config.targets import is_target
from tdtrain.errors import UsageError

COMPOSITIONS = ("flatten", "axial", "kernel")
SIDES = ("model", "mixer")


class Candidate(Request):
    def __init__(self, keywords: Mapping[str, Any], has_own_size: bool) -> None:
        super().__init__(keywords)
        self.has_own_size = has_own_size


def line_up(candidates: Any, keywords: Mapping[str, Any], usual: Sequence[str]) -> dict[str, Candidate]:
    """By name. With `model` or `mixer` in place of `candidates`, the other one varies."""
    shared = Request(keywords)
    task = identity("task", shared.given.get("task"))
    sections = {side: dict(shared.given.get(side, {})) for side in SIDES}
    model, mixer = (
        {key: sections[side].pop(key) for key in ("name", TARGET) if key in sections[side]} for side in SIDES
    )
    model = {"name": sections["model"].pop("composition")} if is_target(model.get("name", "")) else model
    if candidates is not None and model:
        raise UsageError(f"Give model={identity('model', model)} or candidates=, not both.")
    if candidates is not None:
        chosen = _listed(candidates)
    elif model or mixer:
        mixers = (
            [{}] if mixer or is_whole_model(model) else [{"mixer": name} for name in presets.choices("mixer")]
        )
        chosen = [
            (None, {"model": each} | other)
            for each in ([model] if model else COMPOSITIONS)
            for other in mixers
        ]
    else:
        own_choice = "/".join(presets.usual(side, task) for side in SIDES)
        is_new = "/" in usual[0] and own_choice not in usual  # what `train` would use on this task
        chosen = _listed([*[own_choice] * is_new, *usual])
    own: dict[str, dict[str, Any]] = {}
    for name, keys in chosen:
        given = Request(keys).given
        if (
            not is_whole_model(given.setdefault("model", {}))
            and identity("mixer", given.get("mixer")) is None
        ):
            given["mixer"] = (mixer or {"name": presets.usual("mixer", task)}) | given.get("mixer", {})
        name = name or "/".join(
            _label(identity(side, given[side]) or "flatten") for side in SIDES if side in given
        )
        if name in own and own[name] != given:
            raise UsageError(
                f"Two candidates are called {name}. Name them: candidates={{'small': ..., 'large': ...}}."
            )
        own[name] = given
    sized = {name for name, keys in own.items() if keys["model"].keys() & {"d_model", "mlp_ratio"}}
    for side, section in sections.items():
        for key, value in section.items():
            for name in _owners(own, side, key):
                own[name][side] = merge({key: value}, own[name].get(side, {}))
    rest = {key: each for key, each in keywords.items() if key not in SIDES}
    return {name: Candidate(rest | keys, name in sized) for name, keys in own.items()}


def _listed(candidates: Any) -> list[tuple[str | None, dict[str, Any]]]:
    if isinstance(candidates, Mapping):
        return [(str(name), _keys(each)) for name, each in candidates.items()]
    listed = candidates if isinstance(candidates, list | tuple) else [candidates]
    if not listed or "" in listed:
        raise UsageError("candidates has an empty name. Write candidates=[flatten/attention,axial/lstm].")
    return [(None, _keys(each)) for each in listed]


def _keys(candidate: Any) -> dict[str, Any]:
    """From `composition/mixer`, either of which may be a path with slashes, from keys, or from a model."""
    if isinstance(candidate, Mapping):
        if any("." in key for key in candidate):  # as in {"model": "axial", "model.n_layers": 2}
            named = {
                f"{key}.name" if key in SIDES and isinstance(each, str) else key: each
                for key, each in candidate.items()
            }
            candidate = unflatten(named)
        if TARGET in candidate or not candidate.keys() & {*SIDES}:
            return {"model": dict(candidate)}
        for key in candidate.keys() - {*SIDES, "standardize"}:
            raise UsageError(
                f"A candidate sets model, mixer and standardize. {key} is the same for all of them."
            )
        return dict(candidate)
    if not isinstance(candidate, str):
        return {"model": candidate}
    model, _, mixer = candidate.partition("/")
    if model not in presets.choices("model") and (
        found := re.fullmatch(r"(.*?\.py(?::\w+)?)(?:/(.+))?", candidate)
    ):
        model, mixer = found.groups()
    return {"model": model} | ({"mixer": mixer} if mixer else {})


def _label(spec: Any) -> str:
    """An object goes by the name of its class."""
    return str(spec).removesuffix(">").rpartition(".")[2] if str(spec).startswith("<") else str(spec)


def _owners(own: dict[str, dict[str, Any]], side: str, key: str) -> list[str]:
    """A key such as `model.gate` goes to the candidates that have it, or else to users' own parts."""

    def has(keys: dict[str, Any]) -> bool:
        if TARGET in keys["model"]:
            return side == "model" and takes(keys["model"][TARGET], key)
        if side not in keys:  # a rival has no mixer
            return False
        name = identity(side, keys[side])
        return key in presets.defaults({side: name if name in presets.choices(side) else None}).get(side, {})

    users = [name for name, keys in own.items() if is_target(identity(side, keys.get(side)) or "")]
    return [name for name, keys in own.items() if has(keys)] or users or list(own)
