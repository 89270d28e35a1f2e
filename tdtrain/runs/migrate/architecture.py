"""A stored `Architecture`, as the dict of its fields, and the weights that go with it."""

from typing import Any


def upgraded(architecture: dict[str, Any]) -> dict[str, Any]:
    return architecture
