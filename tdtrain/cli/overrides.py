"""Hydra's override grammar, for commands with keys of their own."""

import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from tdtrain.errors import UsageError, require_choice

PATH_KEYS = ("out", "run", "input", "output", "init_from", "task.path", "task.test_path", "model.pretrained")
NAME_KEYS = ("task.time", "task.axes", "task.target", "task.covariates", "task.names", "model.order")
_PARSER = OverridesParser.create()


def quoted(argument: str) -> str:
    """Paths and column names hold brackets and letters that Hydra's grammar wants in quotes. Add those."""
    key, _, value = argument.partition("=")
    name = key.lstrip("+")
    if not value or value == "null" or "${" in value or re.match(r"""\[?\s*['"]""", value):
        return argument
    if name in PATH_KEYS or (name in ("model", "mixer", "task") and ".py" in value):
        return f"{key}={','.join(map(_quote, value.split(',')))}"
    if name in NAME_KEYS and value.startswith("[") and value.endswith("]") and "],[" not in value:
        return f"{key}=[{','.join(_quote(item.strip()) for item in value[1:-1].split(',') if item.strip())}]"
    if (
        name in NAME_KEYS
        and not value.startswith("[")
        and "," not in value
        and value not in ("true", "false")
    ):
        return f"{key}={_quote(value)}"
    return argument


def parse(arguments: Sequence[str]) -> list[Override]:
    overrides = []
    for argument in arguments:
        try:
            overrides.append(_PARSER.parse_override(quoted(argument)))
        except HydraException:
            raise UsageError(
                f"Cannot read the argument {argument!r}. Write key=value with no spaces round =, a list as "
                f"key=[a,b], and text with special characters as \"key='text'\"."
            ) from None
    return overrides


def single(override: Override) -> Any:
    if override.is_sweep_override():
        raise UsageError(
            f"{override.input_line} has several values. For a list write {override.key_or_group}=[a,b]; "
            "to train once with each, add -m."
        )
    return override.value()


def own_keys(
    arguments: Sequence[str], required: Sequence[str], optional: dict[str, Any], prefix: str | None = None
) -> dict[str, Any]:
    """A small command's arguments. Keys that start with `prefix` are accepted too."""
    values = dict(optional)
    for override in parse(arguments):
        key = override.key_or_group
        if not (prefix and key.startswith(prefix)):
            require_choice("key", key, [*required, *optional])
        values[key] = single(override)
        if isinstance(optional.get(key), bool) and not isinstance(values[key], bool):
            raise UsageError(f"{key} is true or false, not {values[key]!r}.")
    if missing := [f"{key}=..." for key in required if values.get(key) in (None, "")]:
        raise UsageError(f"This command needs {' and '.join(missing)}")
    return values


def _quote(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text) + "'"
