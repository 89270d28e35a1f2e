"""What each key means, from the docstring of the class that takes it."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tdtrain.config import presets


def meanings(kind: Any) -> dict[str, str]:
    """From the `Args:` of a class's docstring, and of its bases'."""
    found: dict[str, str] = {}
    for base in reversed(kind.mro()):
        arguments = inspect.cleandoc(base.__dict__.get("__doc__") or "").partition("Args:")[2]
        for names, text in re.findall(r"^    (\w[\w, ]*): (.*(?:\n        .*)*)", arguments, re.MULTILINE):
            found |= dict.fromkeys(names.split(", "), " ".join(text.split()))
    return found


def own_keys(group: str, name: str) -> dict[str, Any]:
    """A preset's keys, with their defaults."""
    return {key: value for key, value in presets.preset(group, name)[group].items() if key != "name"}


def by_meaning(
    defaults: Mapping[str, Any], described: Mapping[str, str]
) -> Iterator[tuple[dict[str, str], str]]:
    """The keys that share each meaning, with their defaults as they are typed."""
    rows: dict[str, dict[str, str]] = {}
    for key, value in defaults.items():
        rows.setdefault(described[key], {})[key] = json.dumps(value, separators=(",", ":")).replace('"', "")
    return ((keys, meaning) for meaning, keys in rows.items())
