"""Versions and devices, the output folder's filesystem, and W&B."""

import netrc
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import torch

from tdtrain.costs.memory import in_bytes
from tdtrain.doctor.checkup import Finding, attempt
from tdtrain.files import write_text
from tdtrain.ops.library import kernels_in_use
from tdtrain.processes import usable_cores
from tdtrain.runs.folder import locked
from tdtrain.runs.provenance import environment

TRY_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def check_machine(scratch: Path) -> Iterator[Finding]:
    packages = environment()["packages"]
    shown = ("tdtrain", "python", "torch", "lightning", "hydra-core", "wandb")
    yield Finding("versions", "", ", ".join(f"{name} {packages.get(name) or 'absent'}" for name in shown))
    abilities = torch.backends.cpu.get_cpu_capability()
    yield Finding("cpu", "", f"{platform.system()} {platform.machine()}, {usable_cores()} cores, {abilities}")
    kernels = f"compiled for {abilities}" if kernels_in_use() else "not in use, so CPU runs are slower"
    yield Finding("cpu kernels", "", kernels)
    yield from _gpus()
    for name, check in {"locking": _locking, "renaming": _renaming, "W&B": _wandb}.items():
        yield attempt(name, partial(check, scratch))


def _gpus() -> Iterator[Finding]:
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        software = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        yield Finding(f"cuda:{index}", "", f"{card.name}, {in_bytes(card.total_memory)}, {software}")
    if not torch.cuda.device_count():
        reason = "torch sees no GPU" if torch.version.cuda else "this torch was built without CUDA"
        yield Finding("cuda", "", f"none: {reason}")


def _locking(scratch: Path) -> Finding:
    with locked(scratch) as has_locks:
        if not has_locks:
            return Finding("locking", "note", "there are no locks, so start only one run in a folder")
        other = subprocess.run([sys.executable, "-c", TRY_LOCK, scratch / ".lock"], capture_output=True)
    if other.returncode:
        return Finding("locking", "ok", "a second process is kept out of a live run's folder")
    return Finding("locking", "FAILED", "a second process took a lock that was held")


def _renaming(scratch: Path) -> Finding:
    file = scratch / "saved"
    write_text(file, "earlier")
    with file.open() as reader:
        write_text(file, "later")
        is_whole = (reader.read(), file.read_text()) == ("earlier", "later")
    if not is_whole:
        return Finding("renaming", "FAILED", "a file is not replaced whole, so a kill may spoil a checkpoint")
    return Finding(
        "renaming", "ok", f"a file is replaced whole; {in_bytes(shutil.disk_usage(scratch).free)} free"
    )


def _wandb(scratch: Path) -> Finding:
    """Names neither the key nor the server, as the table may be pasted anywhere."""
    if not find_spec("wandb"):
        return Finding("W&B", "note", "wandb is not installed, and only logger=wandb needs it")
    import wandb

    settings = wandb.setup().settings
    mode, has_key = settings.mode, bool(settings.api_key or settings.identity_token_file)
    with suppress(FileNotFoundError):
        has_key |= urlsplit(settings.base_url).netloc in netrc.netrc(os.environ.get("NETRC") or None).hosts
    with wandb.init(dir=scratch, mode="offline", settings=wandb.Settings(console="off")) as run:
        run.log({"check": 1})
    wandb.teardown()
    login = "a key is stored, and was not tried" if has_key else "not logged in"
    if mode == "online" and not has_key:
        return Finding("W&B", "note", f"{login}, so logger=wandb will log offline, which works")
    return Finding("W&B", "ok", f"mode {mode}; {login}; logging offline works")
