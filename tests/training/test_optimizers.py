"""Muon against its definition, and the defaults that follow the data."""

import os

import pytest
import torch
from commands import SMALL_LATTICE, TINY, TINY_KEYS, finish, start, train, weight_bytes, weight_gap
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Timer
from torch import nn

import tdtrain
from tdtrain.cli.main import main
from tdtrain.config.request import Request
from tdtrain.ops.newton_schulz import NEWTON_SCHULZ, STEPS, orthogonalize
from tdtrain.tasks import Cumsum
from tdtrain.training.optim import build_optimizer


def by_singular_values(matrix):
    u, s, vh = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for a, b, c in [NEWTON_SCHULZ] * STEPS:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def muon_for(model, **keys):
    return build_optimizer(
        model, Request({"task": "arrays", "optim": {"name": "muon"} | keys}).config().optim
    )


def orthogonal_names(model):
    groups = muon_for(nn.ModuleList([model])).param_groups
    chosen = {each for group in groups if group["orthogonal"] for each in group["params"]}
    return {name for name, each in model.named_parameters() if each in chosen}


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 24), st.integers(1, 24), st.floats(1e-8, 1e8))
def test_orthogonalizing_acts_on_the_singular_values_alone(rows, columns, scale):
    matrices = torch.randn(3, rows, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([by_singular_values(each) for each in matrices])
    torch.testing.assert_close(orthogonalize(matrices * scale), expected)
    assert not orthogonalize(0 * matrices).any()


def test_hidden_matrices_follow_muon_and_the_rest_follows_adamw():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(9, 8), nn.Linear(8, 12), nn.Linear(12, 8), nn.Linear(8, 9)).double()

    ours, theirs, x = network(), network(), torch.randn(20, 9, dtype=torch.float64)
    optimizer = muon_for(ours, lr=0.01, weight_decay=0.1)
    hidden, ends = [theirs[1].weight, theirs[2].weight], [theirs[0].weight, theirs[3].weight]
    rest = [{"params": ends, "weight_decay": 0.1}, {"params": [each.bias for each in theirs]}]
    adamw = torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.98), weight_decay=0)
    sums = [torch.zeros_like(each) for each in hidden]
    for _ in range(4):
        for model in (ours, theirs):
            model.zero_grad()
            (model(x).tanh() - x).square().mean().backward()
        optimizer.step()
        adamw.step()
        for weight, total in zip(hidden, sums, strict=True):
            total.mul_(0.95).add_(weight.grad)
            update = by_singular_values(weight.grad + 0.95 * total) * 0.5 * 12**0.5
            weight.data.mul_(1 - 0.01 * 0.1).sub_(0.01 * update)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("name", "scale", "rate"), [("muon", 1, 0.08), ("muon", 0.05, 0.01), ("adamw", 1, 0.01)]
)
def test_under_muon_positions_move_in_proportion_to_their_size(name, scale, rate):
    model = tdtrain.LatticeModel(tdtrain.Lattice((4, 4)), 1, 1, d_model=8, position_scale=scale)
    rates = {
        each: group["lr"]
        for group in muon_for(model, name=name, lr=0.01).param_groups
        for each in group["params"]
    }
    assert [rates.pop(each) for each in model.positions.tables] == [rate] * 2
    assert set(rates.values()) == {0.01}


def test_adamw_scale_speeds_up_what_muon_leaves_and_belongs_to_muon_alone():
    def rates(**optim):
        module = tdtrain.LatticeModule.for_task(Cumsum(), optim={"lr": 0.01, **optim})
        groups = build_optimizer(module.model, module._config.optim).param_groups
        return {(group.get("orthogonal", False), round(group["lr"], 6)) for group in groups}

    assert rates(name="muon") == {(True, 0.01), (False, 0.03), (False, 0.24)}
    assert rates(name="muon", adamw_scale=1) == {(True, 0.01), (False, 0.01), (False, 0.08)}
    assert rates(name="adamw") == {(False, 0.01)}
    with pytest.raises(tdtrain.UsageError, match=r"no key optim\.adamw_scale"):
        rates(name="adamw", adamw_scale=2)


def test_the_ends_the_positions_and_the_dynamics_are_left_to_adamw():
    model = tdtrain.LatticeModel(tdtrain.Lattice((9, 9)), 9, 9, "axial", "s4d", d_model=16, n_layers=2)
    assert {name.split(".", 3)[3] for name in orthogonal_names(model)} == {
        "op.mixer.out.weight",
        "op.up.weight",
        "op.down.weight",
    }


@pytest.mark.slow
def test_muon_resumes_exactly_and_does_not_depend_on_the_processes(tmp_path, stop_at):
    keys = [*SMALL_LATTICE, "optim=muon", "task.occupancy=0.6"]
    train(tmp_path / "whole", *keys)
    stop_at(7)
    assert main(["train", *TINY, *keys, f"out={tmp_path / 'stopped'}"]) == 143
    train(tmp_path / "stopped")
    assert weight_bytes(tmp_path / "stopped") == weight_bytes(tmp_path / "whole")
    finish(start(tmp_path / "two", *keys, "trainer.devices=2", "trainer.precision=64"))
    train(tmp_path / "one", *keys, "trainer.precision=64")
    assert weight_gap(tmp_path / "one", tmp_path / "two") < 1e-7
    train(tmp_path / "adamw", *keys, "optim=adamw")
    assert weight_gap(tmp_path / "adamw", tmp_path / "whole") > 1e-3


class Opinionated(Cumsum):
    def defaults(self):
        return {
            "trainer": {"max_steps": int(os.environ.get("OPINIONATED_STEPS", 7))},
            "model": {"d_model": 12, "n_heads": 3},
            "batch_size": 5,
        }


@pytest.mark.usefixtures("no_figures")
def test_a_tasks_defaults_yield_to_given_keys_and_leave_a_stored_run_alone(tmp_path, monkeypatch, stop_at):
    task = Opinionated(shape=[3, 4], n_val=8, n_test=8)
    stop_at(3)
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(task, model={"n_heads": 2}, out=tmp_path / "a")
    monkeypatch.setenv("OPINIONATED_STEPS", "9")
    run = tdtrain.train(task, out=tmp_path / "a")
    model = run.config["model"]
    assert (run.result["steps"], run.config["batch_size"], model["d_model"], model["n_heads"]) == (
        7,
        5,
        12,
        2,
    )
    own = tdtrain.train(task, model=nn.Linear(1, 1), trainer={"max_epochs": 1}, out=tmp_path / "b")
    assert own.result["steps"] == 100
    assert tdtrain.LatticeModule.for_task(task).model.model.stack.d_model == 12
    assert tdtrain.cost(task, ["flatten"], **TINY_KEYS).attrs["batch_size"] == 6
    assert tdtrain.cost(task, ["flatten"]).attrs["batch_size"] == 5


@pytest.fixture
def clock(monkeypatch):
    """Each step takes one second of Lightning's timer."""
    seconds, original = [0], tdtrain.LatticeModule.training_step

    def training_step(module, *arguments):
        seconds[0] = module.global_step + 1
        return original(module, *arguments)

    monkeypatch.setattr(tdtrain.LatticeModule, "training_step", training_step)
    monkeypatch.setattr(Timer, "time_elapsed", lambda *arguments: seconds[0])
    return seconds


@pytest.mark.usefixtures("no_figures")
def test_the_schedule_is_fitted_to_a_time_limit(tmp_path, clock):
    def rates(name, fits=True, **trainer):
        clock[0] = 0
        run = tdtrain.train(
            Cumsum(shape=[2, 2], n_val=4, n_test=4),
            **{"model": TINY_KEYS["model"], "optim": {"lr": 1e-3, "warmup": 0.1}, "out": tmp_path / name},
            scheduler={"name": "linear", "fit_time": fits},
            trainer={"log_every_n_steps": 1} | trainer,
        )
        return (run.history["lr"].dropna() * 1e3).tolist()

    assert rates("alone", max_time=20) == pytest.approx([0, 0.5, *((20 - i) / 18 for i in range(2, 20))])
    hurried = rates("hurried", max_time=20, max_steps=10_000)
    assert len(hurried) == 20 and max(hurried) > 0.95 and hurried[-1] < 0.06
    assert max(rates("cut", fits=False, max_time=20, max_steps=10_000)) < 0.03
    assert rates("at ease", max_time=30, max_steps=20) == rates("unlimited", max_steps=20)
