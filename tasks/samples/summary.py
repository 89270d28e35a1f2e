"""What a run says of the inputs and targets of arrays and Datasets."""

from typing import Any

from tdtrain.data import Description, Objective, Regression


def channel_summary(described: Description, n_classes: int) -> dict[str, str]:
    target = f"{n_classes} classes" if n_classes else f"{described.d_output} channel(s)"
    missing = ", some missing" if described.missing_inputs else ""
    return {
        "input": f"{described.d_input} channel(s){missing}",
        "target": f"{target} for each {'sample' if described.pooled else 'cell'}",
    }


def chosen_units(objective: Objective, given: bool | None) -> dict[str, Any]:
    if given is None and isinstance(objective, Regression) and len(objective.targets) > 1:
        return {"same_units": objective.same_units}
    return {}
