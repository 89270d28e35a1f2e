"""Settings as the arguments of a command."""

import re
from typing import Any

RESERVED = ("null", "true", "false", "inf", "nan")


def quote(text: str) -> str:
    """As Hydra's grammar reads it back, letter for letter."""
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text) + "'"


def as_argument(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(as_argument, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{as_argument(entry)}' for key, entry in value.items())}}}"
    if isinstance(value, str):
        is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", value, re.ASCII) and value.lower() not in RESERVED
        return value if is_plain else quote(value.replace("${", r"\${"))
    return "null" if value is None else str(value).lower()
