"""Hugging Face ViT checkpoints: their architecture, preprocessing and weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdtrain.errors import UsageError
from tdtrain.models.hub import CheckpointFiles
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.models.positions import resample

# What the format means by a key that is left out.
CONFIG_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
    "qkv_bias": True,
}
PREPROCESSOR_DEFAULTS: dict[str, Any] = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "resample": 2,  # PIL's bilinear filter
}


class Pretrained:
    """A ViT checkpoint, by hub id or folder. Only its settings are read until `load_into`.

    `architecture` holds the keyword arguments for `ViT`. Its input is `(pixels - mean) / std`, for pixels
    in [0, 1] resized to `image_size` with the PIL filter `resample`. Without a classifier, `n_classes` is 0.
    """

    def __init__(self, source: str | Path) -> None:
        self._files = CheckpointFiles(source)
        self.source = self._files.source
        config = self._read_config()
        patch = _pair(config["patch_size"])
        self._grid = [size // side for size, side in zip(_pair(config["image_size"]), patch, strict=True)]
        self._qkv_bias: bool = config["qkv_bias"]
        self.channels: int = config["num_channels"]
        self.labels = _labels(config)
        self.n_classes = len(self.labels)
        self.architecture: dict[str, Any] = {
            "composition": "flatten",
            "mixer": "attention",
            "positions": "full",
            "pool": "cls",
            "patch": list(patch),
            "d_model": config["hidden_size"],
            "n_layers": config["num_hidden_layers"],
            "n_heads": config["num_attention_heads"],
            "mlp_ratio": config["intermediate_size"] / config["hidden_size"],
            "norm_eps": config["layer_norm_eps"],
        }

        steps = _with_defaults(self._files.json("preprocessor_config.json") or {}, PREPROCESSOR_DEFAULTS)
        size = steps.get("crop_size") if steps.get("do_center_crop") else steps.get("size")
        self.image_size = _pair(size or config["image_size"])
        self.resample: int = steps["resample"]
        white = 255 * steps["rescale_factor"] if steps["do_rescale"] else 255
        mean, std = (steps["image_mean"], steps["image_std"]) if steps["do_normalize"] else (0, 1)
        self.mean = [value / white for value in self._per_channel(mean)]
        self.std = [value / white for value in self._per_channel(std)]

    @property
    def preprocessing(self) -> dict[str, Any]:
        """As keys for a task that resizes pictures."""
        from PIL.Image import Resampling

        resizing = {"size": list(self.image_size), "resample": Resampling(self.resample).name.lower()}
        return resizing | {"channels": self.channels, "mean": self.mean, "std": self.std}

    def load_into(self, model: LatticeModel, with_head: bool = True) -> None:
        """Copy the weights into a `ViT` built from `architecture`, whatever its image size."""
        if with_head and not self.n_classes:
            raise UsageError(f"{self.source} has no classifier. Give the model a new head.")
        if model.positions is None or model.positions.kind != "full" or model.lattice.rank != 2:
            raise UsageError(f"{self.source} needs a model with two axes and positions='full'.")
        weights = {name.removeprefix("vit."): value.float() for name, value in self._files.weights().items()}
        try:
            state = self._embeddings(weights, model.positions.trained_shape)
            for layer in range(self.architecture["n_layers"]):
                state |= self._layer(weights, layer)
            state |= _renamed(weights, {"norm": "layernorm"} | ({"head": "classifier"} if with_head else {}))
        except KeyError as error:
            raise UsageError(f"The weights of {self.source} lack {error.args[0]}.") from error
        if model.class_token is None:
            del state["class_token.token"]
        self._check_fit(state, model, with_head)
        model.load_state_dict(state, strict=False)

    def _read_config(self) -> dict[str, Any]:
        config = self._files.json("config.json")
        if config is None:
            raise UsageError(f"{self.source} has no config.json, so it is not a Hugging Face checkpoint.")
        if config.get("model_type") != "vit":
            raise UsageError(f"{self.source} is not a ViT: its model_type is {config.get('model_type')!r}.")
        config = _with_defaults(config, CONFIG_DEFAULTS)
        if config["hidden_act"] != "gelu":
            raise UsageError(f"{self.source} uses the activation {config['hidden_act']!r}; ViT has 'gelu'.")
        return config

    def _per_channel(self, values: float | list[float]) -> list[float]:
        distinct = set(values) if isinstance(values, list) else {values}
        if len(distinct) == 1:
            return [*distinct] * self.channels
        if not isinstance(values, list) or len(values) != self.channels:
            raise UsageError(f"{self.source} has {self.channels} channels, but normalises with {values}.")
        return values

    def _embeddings(self, weights: dict[str, Tensor], grid: tuple[int, ...]) -> dict[str, Tensor]:
        kernel = weights["embeddings.patch_embeddings.projection.weight"]  # (D, C, height, width)
        bias = weights["embeddings.patch_embeddings.projection.bias"]
        positions = weights["embeddings.position_embeddings"][0]  # (1 + patches, D)
        if len(positions) != 1 + self._grid[0] * self._grid[1]:
            raise UsageError(f"The positions of {self.source} do not fit the image_size in its config.json.")
        return {
            "embed.weight": kernel.movedim(1, -1).flatten(1),
            "embed.cell_bias": bias.expand(kernel[0, 0].numel(), -1),
            "class_token.token": weights["embeddings.cls_token"].flatten() + positions[0],
            "positions.tables.0": resample(positions[1:].unflatten(0, self._grid), grid),
        }

    def _layer(self, weights: dict[str, Tensor], layer: int) -> dict[str, Tensor]:
        theirs = f"encoder.layer.{layer}"
        attention, mlp = f"stack.branches.{2 * layer}", f"stack.branches.{2 * layer + 1}"
        names = {
            f"{attention}.norm": f"{theirs}.layernorm_before",
            f"{attention}.op.mixer.out": f"{theirs}.attention.output.dense",
            f"{mlp}.norm": f"{theirs}.layernorm_after",
            f"{mlp}.op.up": f"{theirs}.intermediate.dense",
            f"{mlp}.op.down": f"{theirs}.output.dense",
        }
        parts = [f"{theirs}.attention.attention.{part}" for part in ("query", "key", "value")]
        qkv = torch.cat([weights[f"{part}.weight"] for part in parts])
        bias = (
            torch.cat([weights[f"{part}.bias"] for part in parts])
            if self._qkv_bias
            else qkv.new_zeros(len(qkv))
        )
        fused = {f"{attention}.op.mixer.qkv.weight": qkv, f"{attention}.op.mixer.qkv.bias": bias}
        return _renamed(weights, names) | fused

    def _check_fit(self, state: dict[str, Tensor], model: LatticeModel, with_head: bool) -> None:
        given = {name: tuple(value.shape) for name, value in state.items()}
        wanted = {
            name: tuple(value.shape)
            for name, value in model.state_dict().items()
            if with_head or not name.startswith("head.")
        }
        for name in given | wanted:
            if given.get(name) != wanted.get(name):
                raise UsageError(
                    f"The model does not fit {self.source}: {name} is {wanted.get(name, 'absent')} in the "
                    f"model and {given.get(name, 'absent')} in the checkpoint, which takes {self.channels} "
                    f"channels, images of at least one patch, and {self.architecture}."
                )
        if model.stack.n_heads != self.architecture["n_heads"]:
            raise UsageError(
                f"{self.source} has {self.architecture['n_heads']} heads, not {model.stack.n_heads}."
            )


def _renamed(weights: dict[str, Tensor], modules: dict[str, str]) -> dict[str, Tensor]:
    return {
        f"{ours}.{kind}": weights[f"{theirs}.{kind}"]
        for ours, theirs in modules.items()
        for kind in ("weight", "bias")
    }


def _with_defaults(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return defaults | {key: value for key, value in settings.items() if value is not None}


def _pair(size: int | list[int] | dict[str, int]) -> tuple[int, int]:
    """Height and width, from any of the ways in which the format writes a size."""
    if isinstance(size, dict):
        return (size["height"], size["width"]) if size.get("height") else _pair(size["shortest_edge"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _labels(config: dict[str, Any]) -> list[str]:
    kinds = config.get("architectures") or [
        "ViTForImageClassification" if "id2label" in config else "ViTModel"
    ]
    if not any(kind.endswith("ForImageClassification") for kind in kinds):
        return []
    names = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return [names[index] for index in sorted(names, key=int)]
