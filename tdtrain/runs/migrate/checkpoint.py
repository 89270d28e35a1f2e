"""Lightning checkpoints, of a run or of a `LatticeModule` under a user's own Trainer."""

from collections.abc import Mapping
from typing import Any

from tdtrain.runs.migrate import FORMAT, architecture


def upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """For `trainer.fit`. Today's is returned as it is."""
    if checkpoint.get("tdtrain", {}).get("format") == 1:
        checkpoint["state_dict"] = {_renamed(name): value for name, value in checkpoint["state_dict"].items()}
        _count_last_batch(checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"])
    return checkpoint


def upgraded_hyperparameters(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What `load_from_checkpoint` gives a `LatticeModule` as `stored`. Format 2 had no number."""
    if stored.get("format") == FORMAT or "architecture" not in stored:
        return dict(stored)
    return {**stored, "format": FORMAT, "architecture": architecture.upgraded(stored["architecture"])}


def _renamed(name: str) -> str:
    return f"model.{name.removeprefix('predictor.')}" if name.startswith("predictor.") else name


def _count_last_batch(progress: dict[str, Any]) -> None:
    """Format 1 saved before Lightning counted a batch as complete."""
    for scope in ("total", "current"):
        progress[scope] = dict.fromkeys(progress[scope], progress[scope]["processed"])
    progress["is_last_batch"] = False
