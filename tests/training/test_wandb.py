"""What W&B logged, read back from its own offline files."""

import json
import os
import socket
import subprocess
from collections import Counter
from contextlib import suppress

import lightning
import psutil
import pytest
import wandb
import yaml
from commands import (
    ROOT,
    SMALL_LATTICE,
    TINY,
    TINY_KEYS,
    config_of,
    finish,
    result,
    rows,
    start,
    train,
    wait_for_step,
)
from wandb.proto.wandb_internal_pb2 import Record

import tdtrain
from tdtrain.cli.main import main
from tdtrain.tasks import Cumsum

LOGGED = [*SMALL_LATTICE, "logger=wandb"]


def files(out):
    return sorted(out.glob("wandb/offline-run-*/*.wandb"))


def records(file, kind):
    """The file is a LevelDB log: blocks of 32 KiB, cut into chunks that each have a header of 7 bytes."""
    data, at, pending, found = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        size, part = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if part in (1, 4):  # whole, or last
            record, pending = Record.FromString(pending), b""
            found += [getattr(record, kind)] * record.HasField(kind)
    return found


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(file):
    """A row for each step, and last the figures, which have no step of their own."""
    steps = {}
    for row in (values(record.item) for record in records(file, "history")):
        step = None if any(key.startswith("figures/") for key in row) else row["trainer/global_step"]
        steps[step] = steps.get(step, {}) | row
    return list(steps.values())


@pytest.mark.slow
def test_config_curves_figures_scores_and_weights_are_logged(tmp_path):
    names = [
        "logger.project=p",
        "logger.entity=e",
        "logger.group=g",
        "logger.tags=[a,b]",
        "logger.log_model=true",
    ]
    scores = train(tmp_path, *LOGGED, *names, figures=True)
    (file,) = files(tmp_path)
    run = records(file, "run")[0]
    assert (run.project, run.entity, run.run_group, list(run.tags)) == ("p", "e", "g", ["a", "b"])
    assert values(run.config.update)["model"]["d_model"] == 8
    *curves, last = history(file)
    for logged, row in zip(curves, rows(tmp_path), strict=True):
        expected = {
            key.replace("step", "trainer/global_step"): float(value) for key, value in row.items() if value
        }
        assert {key: logged[key] for key in expected} == pytest.approx(expected, rel=1e-6)
    assert {"lr", "grad_norm", "samples_per_second", "flops_per_second", "train/loss", "val/mse"} <= curves[
        -1
    ].keys()
    assert last["figures/prediction/_type"] == "image-file"
    assert any(metric.step_metric == "trainer/global_step" for metric in records(file, "metric"))
    printed = json.dumps([values(summary.update) for summary in records(file, "summary")])
    assert json.dumps(scores["test"]["mse"]) in printed
    assert json.dumps(scores["baselines"]["chance"]["test"]["mse"]) in printed
    assert "model.safetensors" in [entry.path for entry in records(file, "artifact")[0].manifest.contents]
    assert records(file, "exit")[0].exit_code == 0


def test_a_callback_may_use_wandbs_own_functions(tmp_path, no_figures):
    class Habits(lightning.Callback):
        def on_fit_start(self, trainer, module):
            trainer.logger.watch(module, log_freq=2, log_graph=False)

        def on_train_end(self, trainer, module):
            wandb.log({"mine": 7})

    tdtrain.train(Cumsum(n_val=4, n_test=4), **TINY_KEYS, logger="wandb", callbacks=[Habits()], out=tmp_path)
    logged = [values(record.item) for record in records(files(tmp_path)[0], "history")]
    assert any(row.get("mine") == 7 for row in logged)
    assert any(key.startswith("gradients/") for row in logged for key in row)
    assert wandb.run is None


@pytest.mark.slow
def test_a_studys_runs_are_labelled_and_one_command_syncs_them_all(tmp_path, caplog):
    keys = TINY_KEYS | {
        "seeds": 1,
        "lrs": [0.01, 0.02],
        "jobs": 1,
        "logger": "wandb",
        "out": tmp_path / "a b",
    }
    with caplog.at_level("INFO", "tdtrain"):
        tdtrain.compare(Cumsum(n_val=4, n_test=4), ["axial/conv"], sweep={"task.axis": [0]}, **keys)
    (command,) = [
        message.partition("wandb sync ")[2] for message in caplog.messages if "wandb sync" in message
    ]
    synced = subprocess.check_output(f"ls -d {command}", shell=True, text=True).splitlines()
    assert sorted(synced) == sorted(map(str, tmp_path.rglob("offline-run-*")))
    runs = [records(file, "run")[0] for file in tmp_path.rglob("*.wandb")]
    labels = Counter((run.job_type, values(run.config.update).get("candidate")) for run in runs)
    assert labels == {("search", "axial/conv"): 2, ("seed", "axial/conv"): 1, ("summary", None): 1}
    assert {values(run.config.update)["setting"] for run in runs} == {"task.axis=0"}


@pytest.mark.slow
def test_a_resumed_run_keeps_its_id_and_its_steps(tmp_path, stop_at):
    stop_at(4)
    assert main(["train", *TINY, *LOGGED, f"out={tmp_path}"]) == 143
    for folder in tmp_path.glob("wandb/offline-run-*"):  # its name has the time in whole seconds
        folder.rename(folder.with_name("offline-run-0"))
    train(tmp_path, *LOGGED, figures=True)
    first, second = files(tmp_path)
    assert records(first, "run")[0].run_id == records(second, "run")[0].run_id
    steps = [row["trainer/global_step"] for row in history(first) + history(second)[:-1]]
    assert steps == list(range(13))
    assert [len(records(file, "preempting")) for file in (first, second)] == [1, 0]
    assert all(records(file, "run")[0].resume for file in (first, second))  # or sync would not join them


def test_a_crash_is_recorded_as_a_crash(tmp_path, refused):
    assert "NaN" in refused("train", *TINY, *LOGGED, "optim.lr=1e30", f"out={tmp_path}", status=3)
    assert records(files(tmp_path)[0], "exit")[0].exit_code == 1


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ({}, "not logged in"),
        pytest.param({"WANDB_API_KEY": "0" * 40}, "cannot be reached", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_without_a_login_or_a_server_it_goes_on_offline(tmp_path, key, reason):
    wandb.setup().ensure_service()  # the child inherits this service, as it does under a sweep's agent
    env = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_API_KEY")}
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it never answers
        env |= key | {
            "WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "NETRC": str(tmp_path / "none"),
        }
        printed, _ = finish(start(tmp_path, *LOGGED, env=env))
    assert reason in printed
    assert "wandb sync" in printed, printed
    assert len(history(files(tmp_path)[0])) == result(tmp_path)["steps"] + 2


@pytest.mark.slow
def test_a_sigterm_that_reaches_the_service_too_loses_no_history(tmp_path):
    process = start(tmp_path, *LOGGED, "trainer.max_steps=100000", "trainer.val_check_interval=50000")
    wait_for_step(process, tmp_path, 5)
    for each in [*psutil.Process(process.pid).children(recursive=True), process]:  # as SLURM does
        with suppress(psutil.NoSuchProcess):  # a helper may have ended with its parent
            each.terminate()
    printed, _ = finish(process, 143)
    (file,) = files(tmp_path)
    assert [row["trainer/global_step"] for row in history(file)] == [
        int(row["step"]) for row in rows(tmp_path)
    ]
    assert len(records(file, "preempting")) == 1
    assert records(file, "exit")[0].exit_code == 143
    assert "W&B failed" not in printed


@pytest.mark.slow
def test_a_job_of_the_sweep_file_runs_as_an_agent_starts_it_and_reports_its_metric(tmp_path):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
    from wandb.sdk.lib.config_util import save_config_file_from_dict

    sweep = yaml.safe_load((ROOT / "scripts/wandb_sweep.yaml").read_text())
    fixed = [word for word in sweep["command"] if "=" in word]
    assert sweep["command"] == ["${env}", "${interpreter}", "${program}", *fixed, "${args_no_hyphens}"]
    for pick in (0, -1):
        chosen = {
            key: {"value": spec.get("values", [spec.get("min"), spec.get("max")])[pick]}
            for key, spec in sweep["parameters"].items()
        }
        arguments = [*fixed, *create_sweep_command_args({"args": chosen})["args_no_hyphens"]]
        assert config_of(*arguments).optim.lr == chosen["optim.lr"]["value"]
    save_config_file_from_dict(str(tmp_path / "chosen.yaml"), chosen)
    agent = {"SWEEP_ID": "sweep1", "RUN_ID": "run1", "PROJECT": "theirs", "SWEEP_PARAM_PATH": "chosen.yaml"}
    env = os.environ | {f"WANDB_{name}": value for name, value in agent.items()}
    finish(start(tmp_path / "out", *SMALL_LATTICE, *arguments, env=env, cwd=tmp_path))
    (file,) = files(tmp_path / "out")
    run = records(file, "run")[0]
    assert (run.run_id, run.sweep_id, run.project) == ("run1", "sweep1", "theirs")
    config = values(run.config.update)
    assert (config["model"]["d_model"], config["optim"]["lr"]) == (8, config["optim.lr"])
    summary = {
        key: each for record in records(file, "summary") for key, each in values(record.update).items()
    }
    assert summary[sweep["metric"]["name"]] == result(tmp_path / "out")["val"]["mse"]
