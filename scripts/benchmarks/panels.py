"""How the cost of reaching a forecast's first training step follows rows, series and context.

Each point is a fresh `tdtrain train` on a CSV file. Times are the process's own, on one thread.
"""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv

Point = tuple[int, int, int, str]  # steps, series, context, mixer
START_UP: Point = (200, 1, 24, "attention")
PAIRS: dict[str, tuple[Point, Point]] = {
    "rows": ((1_000, 1_000, 24, "attention"), (10_000, 1_000, 24, "attention")),
    "series, with `mixer=conv`": ((400, 2_000, 24, "conv"), (400, 20_000, 24, "conv")),
    "series, with attention": ((400, 500, 24, "attention"), (400, 5_000, 24, "attention")),
    "context": ((70_000, 1, 87, "attention"), (70_000, 1, 870, "attention")),
    "context, from a long one": ((70_000, 1, 3_000, "attention"), (70_000, 1, 30_000, "attention")),
}


def write_table(path: Path, steps: int, series: int) -> None:
    hours = pa.array(pd.date_range("2015-01-01", periods=steps, freq="h").astype(str))
    names = pa.array([f"meter{i}" for i in range(series)])
    step, name = np.divmod(np.arange(steps * series), series)
    values = 20 + 5 * np.sin(step * np.pi / 12) + np.random.default_rng(0).normal(size=len(step))
    table = pa.table({"hour": hours.take(step), "meter": names.take(name), "load": values.round(2)})
    pyarrow.csv.write_csv(table, path)


def has_stepped(metrics: Path) -> bool:
    return metrics.exists() and any(row.get("lr") for row in csv.DictReader(metrics.read_text().splitlines()))


def first_step(steps: int, series: int, context: int, mixer: str) -> np.ndarray:
    """Seconds, and the peak of resident GiB."""
    with TemporaryDirectory() as folder:
        table, out = Path(folder, "load.csv"), Path(folder, "run")
        write_table(table, steps, series)
        keys = (
            f"model=axial task=table task.time=hour task.axes=[meter] task.target=load task.context={context}"
        )
        command = [
            *keys.split(),
            f"mixer={mixer}",
            f"task.path={table}",
            "trainer=cpu",
            "trainer.log_every_n_steps=1",
            f"out={out}",
        ]
        process = psutil.Popen(
            [sys.executable, "-m", "tdtrain", "train", *command],
            stdout=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        peak = 0
        try:
            while not has_stepped(out / "metrics.csv"):
                if process.poll() is not None:
                    raise RuntimeError(f"Training stopped before its first step: {keys}")
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.02)
            return np.array([sum(process.cpu_times()[:2]), peak / 2**30])
        finally:
            process.kill()
            process.wait()


def main() -> None:
    start_up = first_step(*START_UP)
    print(f"Start-up takes {start_up[0]:.1f} s and {start_up[1]:.2f} GiB.\n")
    print(
        "| Ten times the | Steps × series, context | Seconds | GiB | Time, less start-up | Memory, less "
        "start-up |"
    )
    print("|---|---|--:|--:|--:|--:|")
    for name in PAIRS:
        small, large = (first_step(*point) for point in PAIRS[name])
        sizes = " → ".join(
            f"{steps:,} × {series:,}, {context:,}" for steps, series, context, _ in PAIRS[name]
        )
        growth = (large - start_up) / (small - start_up)
        costs = f"{small[0]:.0f} → {large[0]:.0f} | {small[1]:.2f} → {large[1]:.2f}"
        print(f"| {name} | {sizes} | {costs} | {growth[0]:.1f}× | {growth[1]:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
