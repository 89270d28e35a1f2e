"""What a run was made from: packages and commits."""

import json
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import tdtrain

PACKAGES = (
    "torch",
    "lightning",
    "torchmetrics",
    "hydra-core",
    "numpy",
    "pandas",
    "datasets",
    "safetensors",
    "wandb",
)


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "tdtrain": tdtrain.__version__}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # a run needs neither wandb nor datasets
            versions[name] = metadata.version(name)
    return {
        "packages": versions,
        "git_commit": {"tdtrain": _own_commit(), "working_folder": _commit(Path.cwd())},
    }


def _own_commit() -> str | None:
    root = Path(tdtrain.__file__).parent.parent
    if (root / "train.py").is_file():
        return _commit(root)
    installed = next(iter(metadata.distributions(name="tdtrain")), None)
    origin = installed and installed.read_text("direct_url.json")  # written by `pip install git+...`
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def _commit(folder: Path) -> str | None:
    """Ends in `-dirty` if there are uncommitted changes."""
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return (
        subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout.strip()
        or None
    )
