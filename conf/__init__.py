"""The presets. In them, `${auto:16}` is 16 unless the task's data suggests otherwise."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from tdtrain.config.keys import AUTO
from tdtrain.config.naming import new_run_folder


def _run_folder(_root_: Any) -> str:
    out = _root_.get("out")
    if out not in (None, "", AUTO):
        return str(Path(str(out)).expanduser())
    return OmegaConf.get_cache(_root_)["run_folder"].setdefault("new", str(new_run_folder(_root_)))


OmegaConf.register_new_resolver("auto", lambda usual: usual, replace=True)
OmegaConf.register_new_resolver("run_folder", _run_folder, replace=True)
