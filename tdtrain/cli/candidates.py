"""The models that `compare` and `cost` look at, each with the arguments that would train it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tdtrain.cli.config import resolve, split_config_dir
from tdtrain.cli.overrides import parse, single
from tdtrain.cli.usage import choices
from tdtrain.errors import UsageError
from tdtrain.training.keys import flatten
from tdtrain.training.parts import UserPart
from tdtrain.training.settings import Settings

COMPOSITIONS = ("flatten", "axial", "kernel")


@dataclass(frozen=True)
class Candidate:
    name: str
    arguments: list[str]
    settings: Settings


@dataclass(frozen=True)
class Lineup:
    candidates: list[Candidate]
    shared: Settings
    """The settings without any candidate's own."""


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+~")


def take_keys(arguments: Sequence[str], own: Sequence[str]) -> tuple[list[str], list[str]]:
    """A command's `own` arguments, where a name with a final dot is a prefix, and those for `train`."""
    overrides, folder = split_config_dir(arguments)
    prefixes = tuple(name for name in own if name.endswith("."))
    taken = [word for word in overrides if key_of(word) in own or key_of(word).startswith(prefixes)]
    rest = [word for word in overrides if word not in taken]
    return taken, rest + [f"--config-dir={folder}"] * bool(folder)


def line_up(arguments: Sequence[str], usual: Sequence[str]) -> Lineup:
    """From `train`'s arguments and `candidates=`. With `model=` or `mixer=` alone, the other one varies."""
    choosing, rest = take_keys(arguments, ("candidates", "model", "mixer"))
    chosen = {key_of(word): word for word in choosing}
    model, mixer = (
        str(single(parse([chosen[key]])[0])) if key in chosen else None for key in ("model", "mixer")
    )
    if "candidates" in chosen:
        if model:
            raise UsageError(f"Give model={model} or candidates=, not both.")
        pairs = [_split(name, mixer or "attention") for name in _listed(chosen["candidates"])]
    elif model or mixer:
        mixers = [mixer] if mixer else list(choices("mixer"))
        pairs = [(each, other) for each in ([model] if model else COMPOSITIONS) for other in mixers]
    else:
        pairs = [_split(name, "attention") for name in usual]
    pairs = list(dict.fromkeys(pairs))

    places = [word for word in rest if word.startswith("--config-dir")]
    groups = [word for word in rest if key_of(word) == "experiment"] + places
    options = [word for word in rest if key_of(word).startswith(("model.", "mixer."))]
    common = _keys(["model=axial", *groups], options)
    shared = [word for word in rest if word not in options or _has(common, word)]
    special = [word for word in rest if word not in shared]
    known = {pair: _keys([f"model={pair[0]}", f"mixer={pair[1]}", *groups], special) for pair in pairs}

    def applies(word: str, pair: tuple[str, str]) -> bool:
        """A key such as `model.gate` goes to those that have it, or else to users' own parts."""
        owners = [each for each in pairs if _has(known[each], word)]
        side = key_of(word).startswith("mixer.")
        return pair in (owners or [each for each in pairs if UserPart.parse(each[side])] or pairs)

    def candidate(pair: tuple[str, str]) -> Candidate:
        own = [f"model={pair[0]}", f"mixer={pair[1]}", *shared, *(w for w in special if applies(w, pair))]
        return Candidate("/".join(pair), own, Settings.check(resolve(own)))

    settings = Settings.check(resolve(["model=axial", "mixer=attention", *shared]))
    return Lineup([candidate(pair) for pair in pairs], settings)


def _listed(argument: str) -> list[str]:
    """Paths hold letters that Hydra's grammar refuses, so it is asked only about a list with quotes."""
    text = argument.partition("=")[2].strip()
    names: Any = text.removeprefix("[").removesuffix("]").split(",")
    if re.search(r"""(^|[\[,])\s*['"]""", text):
        names = single(parse([argument])[0])
    names = [str(name).strip() for name in (names if isinstance(names, list) else [names])]
    if not all(names):
        raise UsageError(f"{argument} has an empty name. Write candidates=[flatten/attention,axial/lstm].")
    return names


def _split(name: str, usual_mixer: str) -> tuple[str, str]:
    """Either side of `composition/mixer` may be a path with slashes of its own."""
    composition, _, mixer = name.partition("/")
    if composition not in choices("model") and (found := re.fullmatch(r"(.*?\.py(?::\w+)?)(?:/(.+))?", name)):
        composition, mixer = found.groups()
    return composition, mixer or usual_mixer


def _keys(groups: list[str], wanted: list[str]) -> list[str]:
    """The keys that these config groups have. Composing is slow, so only if some are `wanted`."""
    return list(flatten(resolve(groups, allow_missing=True))) if wanted else []


def _has(keys: list[str], argument: str) -> bool:
    return any(f"{key_of(argument)}.".startswith(f"{key}.") for key in keys)
