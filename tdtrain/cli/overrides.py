"""Arguments in Hydra's grammar."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from tdtrain.config.keys import unflatten
from tdtrain.config.overrides import quote
from tdtrain.errors import UsageError, require_choice

PATH_KEY = re.compile(r"out|run|input|output|init_from|model\.pretrained|(task|test)\.\w*path")
NAME_KEY = re.compile(r"task\.\w+|model\.order|candidates|monitor")
"""Those that may hold the names of columns, which are quoted if Hydra cannot read them as they are."""
_PARSER = OverridesParser.create()


def parse(arguments: Sequence[str], sweeps: bool = False) -> list[Override]:
    overrides = [_parsed(argument, sweeps) for argument in arguments]
    for argument, override in zip(arguments, overrides, strict=True):
        if override.is_sweep_override() and not sweeps:
            raise UsageError(
                f"{argument} has several values. For a list write {override.key_or_group}=[a,b]; "
                "to run once with each, add -m."
            )
    return overrides


def own_keys(
    arguments: Sequence[str], required: Sequence[str], optional: dict[str, Any], group: str | None = None
) -> dict[str, Any]:
    """A small command's arguments. Those of `group` come as a dict under its name."""
    values = dict(optional)
    for override in parse(arguments):
        key = override.key_or_group
        if not key.startswith(f"{group}."):
            require_choice("key", key, [*required, *optional])
        values[key] = override.value()
        if isinstance(optional.get(key), bool) and not isinstance(values[key], bool):
            raise UsageError(f"{key} is true or false, not {values[key]!r}.")
    if missing := [f"{key}=..." for key in required if values.get(key) in (None, "")]:
        raise UsageError(f"This command needs {' and '.join(missing)}")
    return unflatten(values)


def _parsed(argument: str, sweeps: bool) -> Override:
    for spelling in _spellings(argument, sweeps):
        with suppress(HydraException):
            return _PARSER.parse_override(spelling)
    raise UsageError(
        f"Cannot read the argument {argument!r}. Write key=value with no spaces round =, a list as "
        f"key=[a,b], and text with special characters as \"key='text'\"."
    )


def _spellings(argument: str, sweeps: bool) -> Iterator[str]:
    """Paths and column names hold brackets, commas and letters that Hydra's grammar wants in quotes."""
    key, _, value = argument.partition("=")
    is_bare = value not in ("", "null") and "${" not in value and not re.match(r"""\[?\s*['"]""", value)
    is_path = PATH_KEY.fullmatch(key.lstrip("+")) or (".py" in value and not value.startswith(("[", "{")))
    if is_bare and is_path:
        is_one = not sweeps or Path(value).expanduser().exists()
        yield f"{key}={','.join(map(quote, [value] if is_one else value.split(',')))}"
    yield argument
    if is_bare and NAME_KEY.fullmatch(key.lstrip("+")):
        if value.startswith("[") and value.endswith("]") and "],[" not in value:
            names = filter(None, map(str.strip, value[1:-1].split(",")))
            yield f"{key}=[{','.join(map(quote, names))}]"
        elif not value.startswith("[") and "," not in value:
            yield f"{key}={quote(value)}"
