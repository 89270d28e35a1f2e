"""Settings that come from a pretrained model, or from the run that `init_from` names."""

from typing import Any

from tdtrain.errors import UsageError
from tdtrain.training.folder import RunFolder
from tdtrain.training.parts import UserPart


def inherit(config: dict[str, Any], typed: set[str]) -> dict[str, Any]:
    """`typed` are the keys on the command line, which inherited values never replace."""
    if config["init_from"]:
        return _from_run(config, typed, RunFolder.finished(config["init_from"]))
    if config["model"].get("pretrained"):
        return _from_pretrained(config, typed)
    return config


def _from_run(config: dict[str, Any], typed: set[str], source: RunFolder) -> dict[str, Any]:
    stored, architecture = source.config(), source.record()["architecture"]

    def named(name: str) -> str:
        return str(source.trusted(part, config["trust_code"])) if (part := UserPart.parse(name)) else name

    inherited: dict[str, dict[str, Any]] = {"model": {}, "mixer": {}, "task": {}}
    if config["model"]["name"] == stored["model"]["name"] or "model" not in typed:
        inherited["model"] = stored["model"] | {
            "composition": named(architecture["composition"]),
            "mixers": {axis: named(name) for axis, name in architecture["mixers"].items()} or None,
            "pretrained": None,
            "freeze": False,
            **{key: architecture["options"][key] for key in ("patch", "n_layers")},
        }
        inherited["model"]["name"] = (
            "vit" if stored["model"]["name"] == "vit" else inherited["model"]["composition"]
        )
    if config["mixer"]["name"] == stored["mixer"]["name"] or "mixer" not in typed:
        inherited["mixer"] = stored["mixer"] | {"name": named(architecture["mixer"])}
    own = {
        group: {k: v for k, v in config[group].items() if _is_typed(f"{group}.{k}", typed)}
        for group in inherited
    }
    config = config | {
        group: inherited[group] | own[group] for group in ("model", "mixer") if inherited[group]
    }
    description = source.description()
    if config["task"]["name"] == "images" and "resample" in description.facts and description.input_scaling:
        size, resample = list(description.lattice.shape), description.facts["resample"]
        return _with_preprocessing(config, size, *description.input_scaling, resample)
    return config


def _from_pretrained(config: dict[str, Any], typed: set[str]) -> dict[str, Any]:
    from tdtrain.models.pretrained import Pretrained

    source = Pretrained(config["model"]["pretrained"])
    for key, value in source.architecture.items():
        group, given = (
            ("mixer", config["mixer"]["name"])
            if key == "mixer"
            else (f"model.{key}", config["model"].get(key))
        )
        if group in typed and given != value:
            raise UsageError(
                f"{group}={given} conflicts with model.pretrained, which has {value}. Leave it out."
            )
    if config["mixer"]["name"] != "attention" or config["model"]["composition"] != "flatten":
        raise UsageError(
            "model.pretrained holds flattened attention. Leave out mixer= and model.composition=."
        )
    config = config | {
        "model": config["model"] | {k: v for k, v in source.architecture.items() if k != "mixer"}
    }
    if config["task"]["name"] != "images":
        return config
    return _with_preprocessing(config, list(source.image_size), source.mean, source.std, source.resample)


def _with_preprocessing(
    config: dict[str, Any], size: list[int], mean: list[float], std: list[float], resample: int
) -> dict[str, Any]:
    from PIL.Image import Resampling

    taken = {
        "size": size,
        "channels": len(mean),
        "mean": mean,
        "std": std,
        "resample": Resampling(resample).name.lower(),
    }
    return config | {
        "task": config["task"] | {k: v for k, v in taken.items() if config["task"].get(k) is None}
    }


def _is_typed(key: str, typed: set[str]) -> bool:
    return any(f"{each}.".startswith(f"{key}.") for each in typed)
