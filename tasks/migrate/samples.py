"""How earlier releases split and described samples."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tdtrain.data import Description

NEW_SPLIT_NAMES = {"training", "dev", "testing"}  # which trajectories did not know


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    """They shuffled, let copies into any split, and pooled targets as they were."""
    facts, path = dict(description.facts), Path(str(options.get("path")))
    description = replace(description, classes=facts.pop("classes", None), facts=facts)
    split = {"shuffle": name != "datasets" or options.get("test") is None}
    added: dict[str, Any] = split | {"groups": None, "allow_copies": True}
    if name in ("arrays", "datasets"):
        added["same_units"] = True if description.output_scaling else None
    if name == "datasets":
        facts["shapes"] = dict(zip(("x", "y", "present"), facts["shapes"], strict=False))
        description, added = (
            replace(description, sample_shape=facts["shapes"]["x"]),
            added | {"x": "x", "y": "y"},
        )
    if name == "images":
        from ..images.task import preprocessing_keys

        description = replace(description, inherited_keys=preprocessing_keys(description))
        if format == 1 and (path.suffix == ".parquet" or any(path.rglob("*.parquet"))):
            added["split_names"] = {"*": "train"}
    if format == 1:  # it kept no digests, so only the same split keeps its samples out of a later run's test
        same_split = {"shuffle": True, "split": options["split"], "seed": options["seed"]}
        description = replace(description, inherited_keys=description.inherited_keys | same_split)
    if name == "trajectories":
        folders = {folder.name.lower() for folder in path.rglob("*/")}
        is_undivided = folders & NEW_SPLIT_NAMES and "train" not in folders
        added["split_names"] = "none" if is_undivided else None
    return added | options, description
