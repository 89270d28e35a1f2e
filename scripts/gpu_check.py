"""Everything that depends on a GPU, checked within nine minutes. On a CPU it runs at small sizes.

Each check is a command that passes if it exits with status 0. To add one, give it a row in `checks`.
This file imports nothing from outside Python, so that it can report what is missing.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
NEEDED = (
    *("torch", "lightning", "torchmetrics", "hydra-core", "pydantic", "cloudpickle", "safetensors", "rich"),
    *(
        "numpy",
        "scipy",
        "pandas",
        "pyarrow",
        "matplotlib",
        "pillow",
        "jinja2",
        "psutil",
        "pytest",
        "hypothesis",
    ),
)
OFFLINE = {"WANDB_MODE": "offline", "HF_HUB_OFFLINE": "1"}
NAME_GPUS = (
    "import torch; print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep=', ')"
)
SHOWN_LINES = 200  # of a command's output, from its end


class Check(NamedTuple):
    name: str
    share: int
    """Of the time. What a check does not use goes to the next."""
    command: str
    """The arguments of `python`, run in the checkout. `{seconds}` becomes a little less than its time."""


class Outcome(NamedTuple):
    name: str
    result: str
    seconds: float = 0
    output: str = ""


def checks(small: bool, gpus: int) -> list[Check]:
    size, preset = "--small" if small else "", "gpu" if gpus else "cpu"
    split = f"--trainer {preset if gpus > 1 else 'cpu'} --split 2"
    tests, sizes = ("gpu and not slow", "tiny") if small else ("gpu", "gpu")
    workers = "--numprocesses auto --maxprocesses 6" if version("pytest-xdist") and not small else ""
    exact = f"trainer={preset} trainer.deterministic=true trainer.max_steps={100 if small else 250}"
    return [
        Check("doctor", 100, "-m tdtrain doctor seconds={seconds}"),
        Check("GPU tests", 140, f"-m pytest tests/gpu -q -m '{tests}' {workers} --tb=short -rfEs"),
        *(
            Check(f"{name} on cumsum", 35, f"scripts/learn_cumsum.py {name} --trainer {preset} {size}")
            for name in ("flatten", "axial", "kernel")
        ),
        Check("axial on cumsum, split", 40, f"scripts/learn_cumsum.py axial --small {split}"),
        Check("kill and resume", 65, f"scripts/kill_and_resume.py --kills 1 {exact}"),
        Check("a step beside plain PyTorch", 120, f"scripts/benchmarks/beside_plain.py --sizes {sizes}"),
    ]


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def installed() -> Outcome:
    versions = {package: version(package) for package in NEEDED}
    missing = " ".join(package for package, found in versions.items() if not found)
    lines = [
        f"python {sys.version.split()[0]}",
        *(f"{name} {found}" for name, found in versions.items() if found),
    ]
    result = f"FAILED: python -m pip install {missing}" if missing else "ok"
    return Outcome("packages", result, output="\n".join(lines))


def run(check: Check, deadline: float) -> Outcome:
    """In a process group of its own, so that nothing it started outlives it."""
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | OFFLINE | {"PYTHONPATH": search, "PYTHONUNBUFFERED": "1"}
    start = time.monotonic()
    words = shlex.split(check.command.replace("{seconds}", f"{0.9 * (deadline - start):.0f}"))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *words], cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            status = process.wait(deadline - start)
            result = f"FAILED with status {status}" if status else "ok"
        except subprocess.TimeoutExpired:
            result = "FAILED: out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = f"$ python {shlex.join(words)}\n{''.join(log.readlines()[-SHOWN_LINES:])}"
    return Outcome(check.name, result, time.monotonic() - start, output)


def write_report(path: Path, title: str, outcomes: list[Outcome]) -> None:
    lines = [f"# {title}", "", "| Check | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {name} | {result} | {seconds:.0f} |" for name, result, seconds, _ in outcomes]
    for name, _, _, output in outcomes:
        if output:
            lines += ["", f"## {name}", "", textwrap.indent(output.rstrip(), "    ")]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def run_all(planned: list[Check], title: str, report: Path, deadline: float) -> bool:
    """Whether all passed. The report is written again before and after each check."""
    outcomes = [installed()]
    print(f"{title}\npackages: {outcomes[0].result}", flush=True)
    seconds_per_share = (deadline - time.monotonic()) / sum(check.share for check in planned)
    for index, check in enumerate(planned):
        later = planned[index + 1 :]
        waiting = [Outcome(check.name, "running"), *(Outcome(other.name, "not run") for other in later)]
        write_report(report, title, outcomes + waiting)
        outcomes.append(run(check, deadline - seconds_per_share * sum(other.share for other in later)))
        print(f"{check.name}: {outcomes[-1].result}, in {outcomes[-1].seconds:.0f} s", flush=True)
    write_report(report, title, outcomes)
    print(f"Report: {report}")
    return all(outcome.result == "ok" for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "outputs" / "gpu-check.md")
    parser.add_argument("--seconds", type=float, default=530, help="for all the checks together")
    parser.add_argument("--small", action="store_true", help="the CPU's sizes, also on a GPU")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    gpus = subprocess.run([sys.executable, "-c", NAME_GPUS], capture_output=True, text=True).stdout.strip()
    title = f"tdtrain on {gpus or 'the CPU, since torch finds no GPU'}"
    planned = checks(small=arguments.small or not gpus, gpus=len(gpus.split(", ")) if gpus else 0)
    return int(not run_all(planned, title, arguments.report, deadline))


if __name__ == "__main__":
    sys.exit(main())
