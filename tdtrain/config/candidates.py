"""The models that `compare` and `cost` look at, each with the keys that would train it."""

import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from tdtrain.config import presets
from tdtrain.config.keys import TARGET, is_whole_model, merge, plain, unflatten
from tdtrain.config.own_module import OwnModule, takes_mixer, unused_keys
from tdtrain.config.request import Request, identity, takes
from tdtrain.config.schema import Config
from tdtrain.config.targets import is_target
from tdtrain.errors import UsageError

COMPOSITIONS = ("flatten", "axial", "kernel")
SIDES = ("model", "mixer", "module")
CANDIDATE_KEYS = (*SIDES, "standardize", "init_from")
WEIGHTLESS = ("dropout", "drop_path", "pool", "checkpoint", "chunk")
"""The shared keys of `model` that go to a candidate with `init_from` too. The others are that run's."""
CHOOSERS = ("name", TARGET)
NOT_HANDED_ON = (TARGET, "composition")  # these would make a candidate other than its name says
Keys = dict[str, Any]


class Candidate(Request):
    """`own` are the keys that tell it from the others."""

    def __init__(self, keywords: Mapping[str, Any], own: Keys) -> None:
        super().__init__(keywords)
        self.own = own

    def _checked(self, values: dict[str, Any], allow_missing: bool = False) -> Config:
        config = super()._checked(values, allow_missing)
        config._given -= {"optim.state_space_lr"}  # all candidates get it, and only some have a use for it
        return config

    @property
    def has_own_size(self) -> bool:
        return "init_from" in self.own or not {"d_model", "mlp_ratio"}.isdisjoint(self.own.get("model", {}))


def line_up(
    candidates: Any,
    keywords: Mapping[str, Any],
    usual: Sequence[str],
    remembered: Keys | None = None,
    begun: Container[str] = (),
) -> dict[str, Candidate]:
    """By name. With `model` or `mixer` in place of `candidates`, the other one varies.

    `remembered` are the `shared_keys` of an earlier attempt, for the candidates that have not `begun`.
    """
    given, shared = Request(keywords).given, shared_keys(keywords)
    choices = {side: _choice(given.get(side, {})) for side in ("model", "mixer")}
    if candidates is None and "composition" in shared["model"] and choices["model"].get("name") != "vit":
        choices["model"] = {"name": shared["model"].pop("composition")}
    listed = _listed(candidates) if candidates is not None else _varied(given, choices, usual)
    own = _named(listed, given, choices)
    dealt = {name: dict(keys) for name, keys in own.items()}
    for side in SIDES:
        for key, value in shared[side].items():
            if not (owners := _owners(own, side, key) or _any_with(own, side, key)):
                raise UsageError(f"{side}.{key} applies to none of the candidates. Leave it out.")
            for name in owners:
                dealt[name][side] = merge({key: value}, dealt[name].get(side, {}))
        for key, value in (remembered or {}).get(side, {}).items():
            for name in (name for name in _owners(own, side, key) if name not in begun):
                dealt[name][side] = merge({key: value}, dealt[name].get(side, {}))
    rest = _dealt_rest({key: value for key, value in keywords.items() if key not in SIDES}, given, dealt)
    return {name: Candidate(rest[name] | keys, own[name]) for name, keys in dealt.items()}


def shared_keys(keywords: Mapping[str, Any]) -> Keys:
    """By side, the keys that are for all candidates, but for those that choose a model or a mixer."""
    given = Request({side: keywords.get(side) for side in SIDES}).given
    shared = {side: dict(given.get(side, {})) for side in SIDES}
    if is_target(shared["model"].get("name", "")):
        shared["model"].pop("composition", None)  # a class of the user's is both
    for side in ("model", "mixer"):
        shared[side] = {key: value for key, value in shared[side].items() if key not in CHOOSERS}
    return shared


def chooses_parts(keywords: Mapping[str, Any]) -> bool:
    given = Request({side: keywords.get(side) for side in ("model", "mixer")}).given
    return any(map(_choice, given.values()))


def _choice(section: Keys) -> Keys:
    return {key: section[key] for key in CHOOSERS if key in section}


def _usual(side: str, given: Keys) -> str:
    """What `train` would use."""
    task, chosen = identity("task", given.get("task")), {"experiment": given.get("experiment")}
    if task or not chosen["experiment"]:
        chosen["task"] = task if task in presets.choices("task") else None
    return str(presets.composed(chosen).choices[side])


def _varied(given: Keys, choices: Keys, usual: Sequence[str]) -> list[tuple[str | None, Keys]]:
    has_mixer = choices["mixer"] or isinstance(given.get("model", {}).get("mixers"), list)
    if choices["model"] and (has_mixer or not _has_mixer(given["model"], is_chosen=True)):
        return [(None, {})]
    if choices["model"]:
        return [(None, {"mixer": name}) for name in presets.choices("mixer")]
    if has_mixer:
        return _listed(COMPOSITIONS)
    if not OwnModule(given.get("module")).takes_model:
        return [(None, {})]
    trained = f"{_usual('model', given)}/{_usual('mixer', given)}"
    return _listed([trained, *usual] if "/" in usual[0] and trained not in usual else usual)


def _has_mixer(model: Keys, is_chosen: bool) -> bool:
    return not is_whole_model(model) or takes_mixer(model, is_chosen)


def _listed(candidates: Any) -> list[tuple[str | None, Keys]]:
    if isinstance(candidates, Mapping):
        listed: list[Any] = [(str(name), _keys(candidate)) for name, candidate in candidates.items()]
    else:
        listed = [
            (None, _keys(one))
            for one in (candidates if isinstance(candidates, list | tuple) else [candidates])
        ]
    if not listed or any(keys == {"model": ""} for _, keys in listed):
        raise UsageError("candidates has an empty name. Write candidates=[flatten/attention,axial/lstm].")
    return listed


def _keys(candidate: Any) -> Keys:
    """From `composition/mixer`, either of which may be a path with slashes, from keys, or from an object."""
    if isinstance(candidate, Mapping):
        if any("." in key for key in candidate):  # as in {"model": "axial", "model.n_layers": 2}
            chosen = Request({key: value for key, value in candidate.items() if "." not in key}).given
            candidate = merge(
                chosen, unflatten({key: value for key, value in candidate.items() if "." in key})
            )
        if TARGET in candidate or candidate.keys().isdisjoint(CANDIDATE_KEYS):
            return {_side_of(candidate.get(TARGET)): dict(candidate)}
        for key in candidate.keys() - {*CANDIDATE_KEYS}:
            raise UsageError(
                f"A candidate sets {', '.join(CANDIDATE_KEYS)}. {key} is the same for all of them."
            )
        return dict(candidate)
    if not isinstance(candidate, str):
        return {_side_of(candidate): candidate}
    model, _, mixer = candidate.partition("/")
    if model not in presets.choices("model") and (
        found := re.fullmatch(r"(.*?\.py(?::\w+)?)(?:/(.+))?", candidate)
    ):
        model, mixer = found.groups()
    return {"model": model} | ({"mixer": mixer} if mixer else {})


def _side_of(part: Any) -> str:
    return "module" if hasattr(part, "training_step") else "model"


def _named(listed: list[tuple[str | None, Keys]], given: Keys, choices: Keys) -> dict[str, Keys]:
    """Each with all its parts chosen, so that a name that is made of them says what runs."""
    own: dict[str, Keys] = {}
    unwanted = {side for side in choices if choices[side]}
    for name, keys in listed:
        keys = Request({key: value for key, value in keys.items() if value or key != "init_from"}).given
        module = keys["module"] if TARGET in keys.get("module", {}) else given.get("module")
        for side in ("model", "mixer") if OwnModule(module).takes_model and "init_from" not in keys else ():
            is_open = side == "model" or _has_mixer(keys.get("model", {}), bool(choices["mixer"]))
            if not _choice(keys.get(side, {})) and is_open:
                section = (choices[side] or {"name": _usual(side, given)}) | keys.get(side, {})
                keys |= Request({side: section}).given
                unwanted.discard(side)
        by_layer = keys.get("model", {}).get("mixers", given.get("model", {}).get("mixers"))
        name = name or Path(keys.get("init_from", "")).name
        name = name or _label(keys if keys.keys() & {*SIDES} else {"module": module}, by_layer)
        if own.setdefault(name, keys) != keys:
            raise UsageError(
                f"Two candidates are called {name}. Name them: candidates={{'small': ..., 'large': ...}}."
            )
    for side in sorted(unwanted):
        chosen = identity(side, choices[side])
        raise UsageError(
            f"{side}={chosen} applies to none of the candidates. Give it or candidates=, not both."
        )
    return own


def _label(keys: Keys, by_layer: Any) -> str:
    """An object goes by the name of its class."""
    parts = {side: identity(side, keys.get(side)) for side in ("module", "model", "mixer")}
    if parts["model"] in COMPOSITIONS:
        parts["model"] = identity("model", {"name": keys["model"].get("composition", parts["model"])})
    if isinstance(by_layer, list) and parts["mixer"]:
        parts["mixer"] = "+".join(_short(plain(mixer)) for mixer in by_layer)
    return "/".join(_short(part) for part in parts.values() if part)


def _short(part: Any) -> str:
    name = str(part)
    return name.removesuffix(">").rpartition(".")[2] if name.startswith("<") else name


def _dealt_rest(keywords: Keys, given: Keys, candidates: dict[str, Keys]) -> dict[str, Keys]:
    """A keyword that only some have a use for goes to those alone. If none has, all refuse it."""
    unused = {name: {*unused_keys(given | dict.fromkeys(SIDES) | keys)} for name, keys in candidates.items()}
    refused = set.intersection(*unused.values())
    rest = {
        name: {key: keywords[key] for key in keywords if key not in unused[name] - refused} for name in unused
    }
    without = [name for name, keys in candidates.items() if not _may_have_state_space(keys)]
    for name in without if len(without) < len(candidates) else ():
        if isinstance(optim := rest[name].get("optim"), dict):
            rest[name]["optim"] = {key: value for key, value in optim.items() if key != "state_space_lr"}
    return rest


def _may_have_state_space(keys: Keys) -> bool:
    mixer, model = identity("mixer", keys.get("mixer")) or "", keys.get("model", {})
    return (
        "init_from" in keys
        or mixer in ("s4d", "mamba")
        or is_target(mixer)
        or not model.keys().isdisjoint(("mixers", TARGET))
    )


def _owners(own: dict[str, Keys], side: str, key: str) -> list[str]:
    """A key such as `model.gate` goes to the candidates that have it, or else to users' own parts."""

    def has(keys: Keys) -> bool:
        section = keys.get(side, {})
        if side == "module" and TARGET not in section:  # it has the shared module
            return True
        if side != "module" and "init_from" in keys:
            return side == "model" and key in WEIGHTLESS
        if side != "mixer" and TARGET in section:
            return takes(section[TARGET], key)
        name = identity(side, section)
        if key == "composition" or not name:
            return name == "vit"
        if key == "n_heads" and not _has_heads(keys):
            return False
        return key in presets.defaults({side: name if name in presets.choices(side) else None}).get(side, {})

    users = [name for name, keys in own.items() if is_target(identity(side, keys.get(side)) or "")]
    return [name for name, keys in own.items() if has(keys)] or (users if key not in NOT_HANDED_ON else [])


def _has_heads(keys: Keys) -> bool:
    composition, mixer = keys["model"].get("composition", keys["model"].get("name")), keys.get("mixer", {})
    is_own = any(is_target(spec or "") for spec in (composition, identity("mixer", mixer)))
    return is_own or composition == "kernel" or mixer.get("name") == "attention" or "mixers" in keys["model"]


def _any_with(own: dict[str, Keys], side: str, key: str) -> list[str]:
    """For a key that no preset lists. Building the candidate says whether it exists."""
    return [name for name, keys in own.items() if side in keys and key not in NOT_HANDED_ON]
