"""The generated tasks of earlier releases."""

from typing import Any

from tdtrain.data import Description
from tdtrain.data.synthetic import FEW_CELLS


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    """They were all drawn whole."""
    return options | {"draws": "whole" if description.lattice.n_cells > FEW_CELLS else "auto"}, description
