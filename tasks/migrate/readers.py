"""How earlier releases read arrays, images, scans and trajectories."""

from dataclasses import replace
from typing import Any

from tdtrain.data import Description


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    """Only arrays knew of masks and codes, and those only the usual ones. Pillow read every image."""
    facts = description.facts
    added: dict[str, Any] = {"missing": [], "not_missing": [], "mask_and_scale": False}
    if name == "arrays":
        added = {"missing": None, "not_missing": ["spikes"], "mask_and_scale": True}
    if name == "images":
        added["bands"] = "visible"
        facts = {"value_range": None} | facts | {"bands": "visible", "pixels": "integers"}
    if name == "segmentation":
        bands, bits = ("visible", 8) if description.lattice.rank == 2 else ("all", 16)
        ignored = [] if options.get("ignore") is None else [options["ignore"]]
        added, options = added | {"bands": bands, "colour_bits": bits}, options | {"ignore": ignored}
        facts = facts | {"preprocessor": facts["preprocessor"] | {"bands": bands}, "ignored": ignored}
    return added | options, replace(description, facts=facts)
