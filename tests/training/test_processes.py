"""Real processes, on gloo over the loopback."""

import os
import signal
import socket

import psutil
import pytest
from commands import (
    SMALL_LATTICE,
    finish,
    result,
    rows,
    start,
    train,
    wait_for_step,
    weight_bytes,
    weight_gap,
    write_fields,
)

# Two test samples: fewer than three processes.
EXACT = ["task=occupancy", *SMALL_LATTICE, "task.n_test=2", "trainer.precision=64-true", "batch_size=7"]
LONG = ["trainer.max_steps=80", "trainer.val_check_interval=20", "checkpoint.every_n_steps=7"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    train(out, *EXACT)
    return out


def assert_same_run(out, reference):
    assert weight_gap(out, reference) < 1e-9
    for split in ("val", "test"):
        assert result(out)[split] == pytest.approx(result(reference)[split], rel=1e-9)
    assert [row["step"] for row in rows(out)] == [row["step"] for row in rows(reference)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("devices", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_several_processes_train_as_one_does(alone, tmp_path, devices):
    printed, errors = finish(start(tmp_path, *EXACT, f"trainer.devices={devices}", "logger=wandb"))
    assert_same_run(tmp_path, alone)
    assert printed.count("scored targets") == len(list(tmp_path.glob("wandb/offline-run-*"))) == 1
    assert errors == ""


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["trainer.lattice_parallel=2", "trainer.strategy=fsdp"]])
def test_two_torchrun_nodes_train_as_one_process_does(alone, tmp_path, keys):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    nodes = [
        start(tmp_path, *EXACT, *keys, "trainer.num_nodes=2", launcher=[*torchrun, f"--node-rank={i}"])
        for i in range(2)
    ]
    for node in nodes:
        finish(node)
    assert_same_run(tmp_path, alone)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["trainer.lattice_parallel=2"]])
def test_slurm_tasks_train_as_one_process_does_even_if_one_has_no_sample(tmp_path, keys):
    train(tmp_path / "alone", *EXACT, "batch_size=1")
    job = {
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "1",
        "SLURM_NODEID": "0",
        "SLURM_STEP_ID": "0",
        "SLURM_JOB_ID": "1",
    }
    job |= {"SLURM_NTASKS_PER_NODE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [os.environ | job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    for task in [start(tmp_path / "slurm", *EXACT, "batch_size=1", *keys, env=env) for env in ranks]:
        finish(task)
    assert_same_run(tmp_path / "slurm", tmp_path / "alone")


@pytest.mark.parametrize(
    ("task", "devices"), [("occupancy", 1), pytest.param("arrays", 2, marks=pytest.mark.slow)]
)
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, task, devices):
    data = SMALL_LATTICE if task == "occupancy" else [f"task.path={write_fields(tmp_path / 'data.npz')}"]
    arguments = [
        f"task={task}",
        *data,
        *LONG,
        "model.dropout=0.2",
        "num_workers=1",
        f"trainer.devices={devices}",
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"

    def to_the_end(out):
        finish(start(out, *arguments)) if devices > 1 else train(out, *arguments)

    to_the_end(whole)
    process = start(broken, *arguments)
    wait_for_step(process, broken, 18)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()  # the launcher alone: its children must follow
    finish(process, -signal.SIGKILL)
    assert not [child for child in family if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]

    process = start(broken, *arguments)
    wait_for_step(process, broken, int(rows(broken)[-1]["step"]) + 10)
    number = signal.SIGINT if (task, devices) == ("occupancy", 1) else signal.SIGTERM
    os.killpg(process.pid, number)  # the workers too, as a scheduler or a terminal does
    printed, errors = finish(process, 128 + number)
    assert f"Saved at step {rows(broken)[-1]['step']}." in printed
    assert errors == ""
    assert not (broken / "result.json").exists()

    to_the_end(broken)
    assert weight_bytes(broken) == weight_bytes(whole)
    assert [(row["step"], row["train/loss"]) for row in rows(broken)] == [
        (row["step"], row["train/loss"]) for row in rows(whole)
    ]
    assert [file.name for file in (broken / "checkpoints").iterdir()] == ["last.ckpt"]


@pytest.mark.slow
def test_a_live_run_holds_its_folder_and_one_death_ends_all(tmp_path, refused):
    endless = [*SMALL_LATTICE, "trainer.max_steps=10000000"]
    process = start(tmp_path, *endless, "trainer.devices=2")
    wait_for_step(process, tmp_path, 1)
    assert "Another live run" in refused("train", *process.args[2:], "trainer.devices=1")
    psutil.Process(process.pid).children()[-1].kill()
    assert "SIGKILL" in finish(process, 128 + signal.SIGKILL)[1]


@pytest.mark.slow
def test_a_sweep_gives_each_job_its_own_folder_and_wandb_run(alone, tmp_path):
    finish(start(tmp_path, "-m", *EXACT, "seed=0,1", "trainer.devices=2", "logger=wandb"))
    assert sorted(job.name for job in tmp_path.iterdir()) == ["0", "1", "multirun.yaml"]
    assert_same_run(tmp_path / "0", alone)
    assert weight_gap(tmp_path / "1", alone) > 1e-3
    assert len({file.name for file in tmp_path.glob("*/wandb/offline-run-*/*.wandb")}) == 2
