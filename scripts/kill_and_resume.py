"""Kill a run at random moments, resume it each time, and compare it with one that was never stopped."""

import argparse
import csv
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from tdtrain.runs.folder import RunFolder

# Saving after every step makes many kills land inside a save.
RUN = (
    "task=occupancy task.shape=[4,4] task.n_val=11 task.n_test=11 model.d_model=16 model.n_layers=2 "
    "model.dropout=0.1 batch_size=8 trainer.max_steps=250 trainer.val_check_interval=7 "
    "trainer.log_every_n_steps=1 checkpoint.every_n_steps=1"
)
LONGEST_DELAY = 1.0
TIMED = re.compile("per_second|peak")  # columns of metrics.csv


def attempt(out: Path, overrides: list[str], number: int = 0, delay: float = 0) -> int:
    """Train, and send the signal `delay` seconds after the next save. Returns the exit status."""
    command = [sys.executable, "-m", "tdtrain", "train", *RUN.split(), *overrides, f"out={out}"]
    folder = RunFolder(out)
    earlier = time_of_save(folder)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        if number:
            while process.poll() is None and time_of_save(folder) == earlier:
                time.sleep(0.01)
            time.sleep(delay)
            process.send_signal(number)
    return process.returncode


def time_of_save(folder: RunFolder) -> int:
    return folder.checkpoint.stat().st_mtime_ns if folder.checkpoint.exists() else 0


def saved_step(folder: RunFolder) -> int:
    if not folder.checkpoint.exists():
        return 0
    return torch.load(folder.checkpoint, map_location="cpu", weights_only=True)["global_step"]


def outcome(folder: RunFolder) -> object:
    rows = csv.DictReader(folder.metrics.read_text().splitlines())
    untimed = [{key: value for key, value in row.items() if not TIMED.search(key)} for row in rows]
    return folder.weights.read_bytes(), folder.result()["test"], untimed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("overrides", nargs="*", help="for example trainer=cpu trainer.devices=2")
    arguments, rng = parser.parse_args(), random.Random(0)
    kills, lost, different, runs = Counter[str](), 0, 0, 0
    with tempfile.TemporaryDirectory() as root:
        whole = RunFolder(Path(root, "whole"))
        if status := attempt(whole.path, arguments.overrides):
            return status
        while kills.total() < arguments.kills:
            runs += 1
            folder, step = RunFolder(Path(root, str(runs))), 0
            while kills.total() < arguments.kills and not folder.result_file.exists():
                number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
                status = attempt(folder.path, arguments.overrides, number, rng.uniform(0, LONGEST_DELAY))
                kills[number.name] += status != 0
                previous, step = step, saved_step(folder)
                lost += step < previous or status not in (0, -number, 128 + number)
                print(f"run {runs}: {number.name}, status {status}, saved step {step}", flush=True)
            if not folder.result_file.exists():
                attempt(folder.path, arguments.overrides)
            different += outcome(folder) != outcome(whole)
    print(f"{dict(kills)} over {runs} run(s): {lost} lost, {different} different")
    return int(lost + different > 0)


if __name__ == "__main__":
    sys.exit(main())
