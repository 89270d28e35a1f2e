"""A comparison's `plan.json` and `comparison.json`."""

from collections.abc import Callable
from typing import Any

from tdtrain.config.keys import TARGET, is_whole_model, merge, unflatten

PLAN_FORMAT, RESULT_FORMAT = 3, 1
SIZE_KEYS = ("model.d_model", "model.mlp_ratio", "model.modes", "model.growth")
COMMON_KEYS = (
    *("d_model", "n_layers", "n_heads", "mlp_ratio", "dropout", "patch", "overlap", "d_cell", "positions"),
    *("position_scale", "regrid", "pool", "causal", "order", "directions", "mixers", "checkpoint", "chunk"),
)
"""Those of `model` that every composition had."""
Config = dict[str, Any]


def upgraded_plan(plan: dict[str, Any], configs_of: Callable[[str], list[Config]]) -> dict[str, Any]:
    """Earlier plans had only the candidates' names. The rest is read off `configs_of` each one's runs."""
    if plan["format"] == PLAN_FORMAT:
        return plan
    sizings, names = {}, plan["settings"].get("candidates", list(plan["entrants"]))
    for name, sizing in plan["entrants"].items():
        sizes = {key: value for key, value in sizing["settings"].items() if key in SIZE_KEYS}
        sizings[name] = sizing | {"settings": sizes}
    configs = {name: found for name in sizings if (found := configs_of(name))}
    unsized = {name: merge(found[0], unflatten(sizings[name]["settings"])) for name, found in configs.items()}
    models = (config["model"] for config in unsized.values() if not is_whole_model(config["model"]))
    model: Config = next(models, {})
    settings = {key: value for key, value in plan["settings"].items() if key != "candidates"}
    if plan["format"] == 1 and configs:
        settings = {"match": settings["match"], "budget": {}, "seeds": 3, "seed": 0}
        settings |= _rates([config for found in configs.values() for config in found])
    return {
        "id": plan["id"],
        "target": plan["target"],
        "settings": settings,
        "sizings": sizings,
        "candidates": {name: _parts(unsized[name]) if name in unsized else name for name in names},
        "shared": {"model": {key: model[key] for key in COMMON_KEYS if key in model}},
    }


def upgraded_result(result: dict[str, Any]) -> dict[str, Any]:
    """0.1 recommended nothing, and had no budgets."""
    unknown = dict.fromkeys(("recommended", "recommended_run", "recommended_command"))
    added = {"budget": {"parameters": None, "seconds": None}, "verdict": unknown | {"recommendation": ""}}
    return merge(added, result)


def _parts(config: Config) -> Config:
    sections = {
        side: config[side] for side in (["model"] if is_whole_model(config["model"]) else ["model", "mixer"])
    }
    choosers = ("name", "composition", TARGET)
    return {side: {key: keys[key] for key in choosers if key in keys} for side, keys in sections.items()}


def _rates(configs: list[Config]) -> dict[str, Any]:
    """Format 1 shows them only in its runs. Some of the usual three stand for all of those."""
    rates = sorted({config["optim"]["lr"] for config in configs})
    middle = rates[1] if rates[1:] else float(f"{rates[0] * 3:.1g}")
    usual = [float(f"{middle / 3:.2g}"), middle, float(f"{middle * 3:.2g}")]
    is_search = any(config["seed"] == 0 for config in configs) and set(rates) < set(usual)
    return {"lrs": usual if is_search else rates, "optim.lr": middle}
