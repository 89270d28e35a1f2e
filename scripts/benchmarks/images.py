"""How the time and memory of reading grow with the number of images or array samples.

Each size is read in a fresh process: the task is built, and every sample is fetched once.
"""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from tdtrain.data import Task
from tdtrain.tasks import Arrays, Images

MOST_GROWTH = 12


def write_images(folder: Path, n: int, size: tuple[int, int] = (64, 64)) -> None:
    rng = np.random.default_rng(0)
    for index in range(n):
        (place := folder / str(index % 2)).mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).resize(size).save(place / f"{index}.jpg")


def write_photographs(folder: Path, n: int) -> None:
    write_images(folder, n, (4000, 3000))


def write_arrays(folder: Path, n: int) -> None:
    x = np.random.default_rng(0).standard_normal((n, 32, 32), np.float32)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", x.cumsum(1))


def read(kind: Callable[[Path], Task], folder: Path) -> tuple[float, float]:
    """CPU seconds, and the peak in MiB above that of the imports."""
    start, before = time.process_time(), psutil.Process().memory_info().rss
    task = kind(folder)
    for split in ("train", "val", "test"):
        for _ in task.batches(split, 64):
            pass
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.process_time() - start, (peak - before) / 2**20


def measure(kind: Callable[[Path], Task], write: Callable[[Path, int], None], n: int) -> tuple[float, float]:
    # A child starts from its parent's peak, so the parent must not write the data either.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        pool.submit(write, Path(folder), n).result()
        return pool.submit(read, kind, Path(folder)).result()


def main() -> None:
    cases = {
        "JPEG images of 64²": (Images, write_images, 2_000),
        "12-megapixel photographs": (Images, write_photographs, 10),
        "array samples of 32²": (Arrays, write_arrays, 10_000),
    }
    print("| Data | Number | Seconds | MiB | Growth |\n|---|--:|--:|--:|---|")
    growths = []
    for name, (kind, write, n) in cases.items():
        few, many = measure(kind, write, n), measure(kind, write, 10 * n)
        growths += [slower := many[0] / few[0], larger := many[1] / few[1]]
        print(f"| {name} | {n:,} | {few[0]:.1f} | {few[1]:.0f} | |")
        print(f"| | {10 * n:,} | {many[0]:.1f} | {many[1]:.0f} | {slower:.1f}× time, {larger:.1f}× memory |")
    if max(growths) > MOST_GROWTH:
        raise SystemExit(f"Ten times the data cost more than {MOST_GROWTH} times the time or memory.")


if __name__ == "__main__":
    main()
