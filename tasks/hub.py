"""Data sets on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
from huggingface_hub import HfApi

from tdtrain.errors import UsageError


def load_from_hub(
    name: str, config: str | None, revision: str | None
) -> tuple[dict[str, datasets.Dataset], str | None]:
    """Each of its splits, and the commit that they are from."""
    try:
        commit = HfApi().dataset_info(name, revision=revision).sha
    except Exception:  # the client has errors of many kinds; `datasets` names the cause, or has a copy
        commit = None
    try:
        with without_progress_bars():
            splits = datasets.load_dataset(name, config, revision=commit or revision)
    except Exception as error:
        hint = " Name one with task.config=." if "config" in str(error).lower() else ""
        reason = " ".join(str(error.__cause__ or error).splitlines()[:2])
        raise UsageError(
            f"{name} is no file or folder, and the hub does not give it: {reason}{hint}"
        ) from None
    if commit is None:  # offline, `datasets` gives its newest copy, from a folder named for its commit
        files = " ".join(file["filename"] for split in splits.values() for file in split.cache_files)
        commit = next(iter(re.findall(r"\b[0-9a-f]{40}\b", files)), None)
        if revision and not (commit or "").startswith(revision):
            raise UsageError(
                f"The hub cannot be asked for task.revision={revision}, and the copy of {name} on this "
                f"machine is of {commit or 'an unknown commit'}. Connect to the hub, or leave that key out."
            )
    return dict(splits), commit


@contextmanager
def without_progress_bars() -> Iterator[None]:
    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()
