"""What a run was made from: packages, commits and the contents of its files."""

import hashlib
import json
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import tdtrain
from tdtrain.training.parts import UserPart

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
HASHED_BYTES = 2**30  # past this, a data set is known by its files' names and sizes


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "tdtrain": tdtrain.__version__}
    return {
        "packages": versions | {name: metadata.version(name) for name in PACKAGES},
        "git_commit": {"tdtrain": _own_commit(), "working_folder": _commit(Path.cwd())},
    }


def fingerprints(flat_config: dict[str, Any]) -> dict[str, str]:
    """A digest for each key that names a file, so that moving it is no change and editing it is one."""
    digests = {}
    for key, value in flat_config.items():
        if not isinstance(value, str):
            continue
        if key.startswith(("model.", "mixer.", "task.name")) and (part := UserPart.parse(value)):
            digests[key] = f"{hashlib.sha256(part.source()).hexdigest()}:{part.name}"
        elif key in ("task.path", "task.test_path") and Path(value).exists():
            digests[key] = _digest(Path(value))
    return digests


def _digest(path: Path) -> str:
    digest, room = hashlib.sha256(), HASHED_BYTES
    for file in _data_files(path):
        name = file.relative_to(path).as_posix() if path.is_dir() else ""
        digest.update(repr((name, file.stat().st_size)).encode())
        if room > 0:
            with file.open("rb") as stream:
                while room > 0 and (block := stream.read(2**20)):
                    digest.update(block)
                    room -= len(block)
    return digest.hexdigest()


def _data_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    arrays = sorted(path.glob("*.npy"))
    if arrays or (path / "run.json").exists():  # arrays lie loose among other things; a run is never data
        return arrays
    return [file for child in sorted(path.iterdir()) if child.name[0] != "." for file in _data_files(child)]


def _own_commit() -> str | None:
    root = Path(tdtrain.__file__).parent.parent
    if (root / "train.py").is_file():
        return _commit(root)
    origin = metadata.distribution("tdtrain").read_text("direct_url.json")  # written by `pip install git+...`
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
