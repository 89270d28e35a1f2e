"""Each way onto a cluster, against a real SLURM. However a job is stopped, it ends as an unbroken one."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import ROOT, SMALL_LATTICE, TINY, finish, train, weight_bytes

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif("TDTRAIN_PRIVATE_SLURM" not in os.environ, reason="run make test-slurm"),
]

KEYS = [*TINY, *SMALL_LATTICE, "model.dropout=0.1", "trainer.max_steps=400", "trainer.val_check_interval=200"]
BRAKE = '''
import os, pathlib, time, lightning

class Brake(lightning.Callback):
    """The first attempt crawls, so that there is time to stop it. Each attempt notes its first step."""

    def on_train_start(self, trainer, module):
        self.crawls = trainer.global_step == 0
        if trainer.is_global_zero:
            with open("attempts", "a") as file:
                print(os.environ["SLURM_JOB_ID"], trainer.global_step, trainer.world_size, file=file)

    def on_train_batch_end(self, trainer, *rest):
        if self.crawls and pathlib.Path("crawl").exists():
            time.sleep(1)
'''
# An interactive job, whose memory is given by the CPU and whose step is bound to one of them.
INSIDE_A_JOB = ["srun", "--ntasks=1", "--mem-per-cpu=100", "env", "SLURM_PTY_PORT=1"]


def slurm(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout.strip()


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, [file.read_text() for file in Path().rglob("*.[oe][ur][tr]")]
        time.sleep(0.2)
    return found


def attempts():
    file = Path("attempts")
    return [line.split() for line in file.read_text().splitlines()] if file.exists() else []


def state(job):
    return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")


class Route:
    """`submit` returns a process that waits for the job."""

    processes = 1
    status_if_cancelled = 1

    def submit(self, prefix=()):
        line = [*prefix, *self.command, *KEYS, "callbacks.brake._target_=brake.Brake", "out=out"]
        return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def unbroken(self):
        train(Path("unbroken"), *KEYS)
        return weight_bytes(Path("unbroken"))

    def weights(self):
        return weight_bytes(next(Path("out").rglob("result.json")).parent)


class Script(Route):
    processes = 2
    status_if_cancelled = None
    options = (
        "--nodes=1",
        "--ntasks-per-node=2",
        "--gres=none",
        "--cpus-per-task=1",
        "--mem=1000",
        "--time=30",
    )
    command = ("sbatch", "--wait", *options, str(ROOT / "scripts" / "slurm.sbatch"))

    def unbroken(self):
        slurm("srun", "-n2", "tdtrain", "train", *KEYS, "out=unbroken")  # with no --ntasks-per-node
        return weight_bytes(Path("unbroken"))


class Hydra(Route):
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=10", "hydra.launcher.mem_gb=1")
    command = ("tdtrain", "train", "-m", *launcher)


class Compare(Route):
    status_if_cancelled = 2
    launcher = ("launcher=slurm", "slurm.time=10", "slurm.mem=1000", "slurm.signal_delay_s=120")
    command = ("tdtrain", "compare", "candidates=[flatten]", "seeds=1", "lrs=0.01", *launcher)

    def unbroken(self):
        folder = next(Path("out").rglob("result.json")).parent
        seed = next(line for line in (folder / "config.yaml").read_text().splitlines() if line[:5] == "seed:")
        train(Path("unbroken"), *KEYS, "optim.lr=0.01", seed.replace(": ", "="))
        return weight_bytes(Path("unbroken"))


@pytest.fixture(params=[Script, Hydra, Compare])
def route(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("brake.py").write_text(BRAKE)
    return request.param()


def running_job(route):
    Path("crawl").touch()
    waiting = route.submit()
    job = until(attempts)[0][0]
    time.sleep(2)
    return waiting, job


def require_resumed(route):
    (_, first, _), (_, second, processes) = attempts()
    assert int(first) == 0 < int(second) < 200  # it saved on the signal, before its first checkpoint was due
    assert int(processes) == route.processes
    assert route.weights() == route.unbroken()


@pytest.mark.parametrize("event", ["time limit", "requeue"])
def test_a_job_that_is_queued_again_resumes(route, event):
    waiting, job = running_job(route)
    if event == "requeue":
        slurm("scontrol", "requeue", job)
    else:  # its warning, two minutes before the end, is then due
        slurm("scontrol", "update", f"job={job}", "TimeLimit=2")
    until(lambda: state(job) == "PENDING")
    # SLURM would wait two minutes. With no wait at all, the node may still hold the job's credential revoked.
    slurm("scontrol", "update", f"job={job}", "TimeLimit=10", "StartTime=now+3")
    finish(waiting)
    assert {each[0] for each in attempts()} == {job}
    require_resumed(route)


def test_a_cancelled_job_stays_cancelled_and_resumes_when_it_is_submitted_again(route):
    waiting, job = running_job(route)
    slurm("scancel", job)
    _, errors = waiting.communicate(timeout=120)
    if route.status_if_cancelled:
        assert waiting.returncode == route.status_if_cancelled
        assert "ended without a result" in errors and "Traceback" not in errors, errors
    until(lambda: state(job) != "COMPLETING")
    assert state(job) == "CANCELLED"
    finish(route.submit())
    require_resumed(route)


def test_a_job_is_submitted_from_inside_another(route):
    finish(route.submit(INSIDE_A_JOB))
    assert [each[1:] for each in attempts()] == [["0", str(route.processes)]]
    assert route.weights() == route.unbroken()
