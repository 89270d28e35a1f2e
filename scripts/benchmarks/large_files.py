"""The peak memory of training from a large file, and of predicting a large volume.

python scripts/benchmarks/large_files.py SCRATCH_FOLDER
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import nibabel
import numpy as np


def peak_gibibytes(*arguments: object) -> float:
    process = subprocess.Popen(
        [sys.executable, "-m", "tdtrain", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"tdtrain {arguments[0]} failed.")
    return usage.ru_maxrss / 2**20


def memory(folder: Path) -> None:
    """On generated data: 10 GiB in PDEBench's layout, and a volume of 512 × 512 × 200."""
    rng, quiet = np.random.default_rng(0), ["trainer=cpu", "trainer.enable_progress_bar=false"]
    frames = rng.standard_normal((20, 256, 256), np.float32)
    with h5py.File(folder / "large.hdf5", "w") as file:
        dataset = file.create_dataset("tensor", (2048, *frames.shape), np.float32)
        for number in range(len(dataset)):
            dataset[number] = frames + number / 1000
    keys = [f"task.path={folder / 'large.hdf5'}", "task.split=[2040,4,4]", "trainer.max_steps=100"]
    peak = peak_gibibytes("train", "task=trajectories", *keys, *quiet, f"out={folder / 'flow'}")
    print(f"== training from 10 GiB of HDF5: {peak:.2f} GiB", flush=True)

    for number in range(4):
        mask = rng.integers(0, 3, (64, 64, 64), np.uint8)
        for part, values in {
            "images": mask + rng.standard_normal(mask.shape, np.float32),
            "masks": mask,
        }.items():
            (folder / "small" / part).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / "small" / part / f"{number}.nii")
    keys = [f"task.path={folder / 'small'}", "trainer.max_steps=1"]
    peak_gibibytes("train", "task=segmentation", *keys, *quiet, f"out={folder / 'volumes'}")
    large = nibabel.Nifti1Image(rng.standard_normal((512, 512, 200), np.float32), np.eye(4))
    nibabel.save(large, folder / "large.nii")
    keys = [f"run={folder / 'volumes'}", f"input={folder / 'large.nii'}", f"output={folder / 'masks'}"]
    print(f"== predicting 512 × 512 × 200 voxels: {peak_gibibytes('predict', *keys):.2f} GiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        memory(Path(scratch))
