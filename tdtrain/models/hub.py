"""The files of a Hugging Face checkpoint, from a folder or from the hub."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from tdtrain.errors import UsageError


class CheckpointFiles:
    """Reads JSON and safetensors only, so that no checkpoint can run code."""

    def __init__(self, source: str | Path) -> None:
        self.source = str(source)
        folder = Path(source).expanduser()
        self.folder = folder if folder.is_dir() else None
        looks_like_path = isinstance(source, Path) or self.source.startswith((".", "/", "~"))
        if self.folder is None and looks_like_path:
            raise UsageError(f"There is no folder {self.source}. Give a checkpoint's folder or its hub id.")

    def json(self, name: str) -> dict[str, Any] | None:
        """The settings in a file, or None if the checkpoint has no such file."""
        path = self._find(name)
        if path is None:
            return None
        try:
            settings = json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise UsageError(f"{name} of {self.source} is not valid JSON: {error}") from error
        if not isinstance(settings, dict):
            raise UsageError(f"{name} of {self.source} must hold a JSON object.")
        return settings

    def weights(self) -> dict[str, Tensor]:
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        weights: dict[str, Tensor] = {}
        for name in self._weight_files():
            path = self._find(name)
            if path is None:
                raise UsageError(f"{self.source} lacks {name}, which its index lists.")
            try:
                weights |= load_file(path)
            except SafetensorError as error:
                raise UsageError(f"{name} of {self.source} is damaged: {error}") from error
        return weights

    def _weight_files(self) -> list[str]:
        if self._find("model.safetensors"):
            return ["model.safetensors"]
        index = self.json("model.safetensors.index.json")
        if index is None:
            raise UsageError(
                f"{self.source} has no model.safetensors. Pickled weights (pytorch_model.bin) can run code "
                "and are not loaded: save them again with save_pretrained, which writes safetensors."
            )
        return sorted(set(index.get("weight_map", {}).values()))

    def _find(self, name: str) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self.source, name))
        except errors.LocalEntryNotFoundError as error:
            if try_to_load_from_cache(self.source, name) is not None:  # the cache knows that there is none
                return None
            raise UsageError(
                f"{self.source!r} is not a folder, and its {name} is neither cached nor within reach on the "
                "Hugging Face hub. Check the id and the connection, or give a folder."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise UsageError(
                f"{self.source!r} is neither a folder nor a model that the Hugging Face hub gives you. "
                "Check the spelling; a private or gated model needs `hf auth login`."
            ) from error
