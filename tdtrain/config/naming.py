"""The names of new output folders."""

import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdtrain.config.keys import TARGET, plain


def new_run_folder(config: Mapping[str, Any]) -> Path:
    """From a config's values, or from what Hydra has composed."""
    sections = (config.get("module") or config.get("model"), config.get("datamodule") or config.get("task"))
    parts = (section.get(TARGET, section.get("name")) for section in sections if section)
    return new_folder(*parts, parent=config["trainer"].get("default_root_dir") or "outputs")


def new_folder(*parts: Any, parent: str = "outputs") -> Path:
    """Named after the time and the parts, which may be targets or objects."""
    words = (
        re.findall(r"\w+", str(plain(part)).removesuffix(".py"))[-1:] for part in parts if part is not None
    )
    names = [
        time.strftime("%Y-%m-%d_%H-%M-%S"),
        *(word for found in words for word in found),
        secrets.token_hex(2),
    ]
    return Path(parent, "_".join(names))
