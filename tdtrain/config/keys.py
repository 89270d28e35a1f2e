"""Nested settings as plain data and as dotted keys."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

TARGET = "_target_"
AUTO, MISSING = "auto", "???"
RIVALS = ("fno", "unet")
LONGEST_LIST = 1000  # a longer one is data, not a setting


def is_whole_model(section: Mapping[str, Any]) -> bool:
    """Whether it names a rival or the user's own class, rather than a composition of mixers."""
    return TARGET in section or (section.get("name") in RIVALS and "composition" not in section)


def flatten(config: Mapping[str, Any], prefix: str = "", separator: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        nested = isinstance(value, dict) and value
        flat |= flatten(value, name + separator, separator) if nested else {name: value}
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in flat.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        config = merge(config, value)
    return config


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def simplified(value: Any) -> Any:
    """With paths, tuples and NumPy's scalars as YAML has them. Any other object is left as it is."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and not hasattr(type(value), "__len__"):
        return value.item()
    if type(value).__module__.startswith("omegaconf."):
        from omegaconf import OmegaConf

        return OmegaConf.to_container(value, resolve=True)
    if type(value) is dict:
        return {key: simplified(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | range) and len(value) <= LONGEST_LIST:
        items = [simplified(entry) for entry in value]
        return items if not any(map(is_object, items)) else value
    return value


def is_object(value: Any) -> bool:
    """Whether a setting holds something that cannot be written down."""
    if type(value) is dict:
        return any(map(is_object, value.values()))
    if type(value) is list:
        return len(value) > LONGEST_LIST or any(map(is_object, value))
    return type(value) not in (str, int, float, bool, type(None))


def plain(value: Any) -> Any:
    """With a placeholder, such as `<my.Net>`, for each object."""
    if type(value) is dict:
        return {key: plain(entry) for key, entry in value.items()}
    if not is_object(value := simplified(value)):
        return value
    kind = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
    return f"<{kind.__module__}.{kind.__qualname__}>"


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == AUTO


def is_placeholder(value: Any) -> bool:
    return (
        isinstance(value, str)
        and value.startswith("<")
        and value.endswith(">")
        and "." in value
        and "/" not in value
    )
