"""Nested settings as dotted keys."""

from typing import Any


def flatten(config: dict[str, Any], prefix: str = "", separator: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        flat |= (
            flatten(value, name + separator, separator)
            if isinstance(value, dict) and value
            else {name: value}
        )
    return flat
