"""The generated tasks of earlier releases."""

from typing import Any

from tdtrain.data import Description


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    return options, description
