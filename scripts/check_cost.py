"""The peak memory that `tdtrain cost` expects, beside the peak resident size of real CPU runs.

python scripts/check_cost.py [TEXT]    # Linux; the cases with TEXT in their keys. Exits 1 if one is 30% out
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT = 0.3
ATTENTION = ["flatten/attention", "axial/attention", "kernel/attention"]
CASES = {
    "task.shape=[8,8] batch_size=32": ATTENTION,
    "task.shape=[32,32] batch_size=16": [*ATTENTION, "axial/lstm", "axial/conv", "axial/s4d", "axial/mamba"],
    "task.shape=[32,32,32] batch_size=2": [*ATTENTION[1:], "axial/lstm"],
    "task.shape=[32,32,32] batch_size=8 model.n_layers=3": ["kernel/attention"],
    "task.shape=[32,32,32] batch_size=2 task.occupancy=0.2": ATTENTION[:2],
    **{
        f"task.shape=[48,48,48] batch_size=1 trainer.devices={count} {way}": ["axial/attention", "axial/lstm"]
        for count in (2, 4)
        for way in (f"trainer.lattice_parallel={count}", "trainer.lattice_parallel=2 trainer.strategy=fsdp")
    },
    **{
        f"task.shape=[128,128,128] model.n_layers=3 trainer.devices={n} trainer.lattice_parallel={n}": [
            "axial/attention"
        ]
        for n in (1, 2)
    },
}
SHORT_RUN = ["task=cumsum", "trainer=cpu", "trainer.max_steps=4", "task.n_val=1", "task.n_test=1"]


def peak_of(*arguments: str) -> int:
    """Run a tdtrain command, and return the peak resident bytes of its fullest process."""
    process = subprocess.Popen([sys.executable, "-m", "tdtrain", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"tdtrain {' '.join(arguments)} failed.")
    return usage.ru_maxrss * 1024


def errors_of(keys: str, names: list[str], folder: Path) -> list[float]:
    arguments, output, errors = [*SHORT_RUN, *keys.split()], folder / "cost.json", []
    peak_of("cost", *arguments, f"candidates=[{','.join(names)}]", f"output={output}")
    for index, row in enumerate(json.loads(output.read_text())["rows"]):
        model, mixer = row["name"].split("/")
        measured = peak_of(
            "train", *arguments, f"model={model}", f"mixer={mixer}", f"out={folder / str(index)}"
        )
        errors.append(row["peak_memory"] / measured - 1)
        sizes = " | ".join(f"{n / 1e6:,.0f}" for n in (row["tensor_memory"], row["peak_memory"], measured))
        print(f"| `{keys}` | {row['name']} | {sizes} | {errors[-1]:+.0%} |", flush=True)
    return errors


def main() -> int:
    print("| keys | model | tensors, MB | estimate, MB | measured, MB | error |\n|---|---|--:|--:|--:|--:|")
    errors = []
    for keys, names in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            errors += errors_of(keys, names, Path(folder)) if "".join(sys.argv[1:]) in keys else []
    return int(max(map(abs, errors)) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
