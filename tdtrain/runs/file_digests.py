"""Files, known by their names within a folder and by their contents."""

import hashlib
from pathlib import Path

DISK_BYTES = 2**30
"""The most that is read of any data on disk. Beyond it, files are known by their names and sizes."""


def files_digest(path: Path, files: list[Path]) -> str:
    digest, room = hashlib.sha256(), DISK_BYTES
    for file in files:
        name = file.relative_to(path).as_posix() if path.is_dir() else ""
        digest.update(repr((name, file.stat().st_size)).encode())
        if room > 0:
            with file.open("rb") as stream:
                while room > 0 and (block := stream.read(2**20)):
                    digest.update(block)
                    room -= len(block)
    return digest.hexdigest()
