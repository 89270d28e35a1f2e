import math

import pytest
import torch
from commands import SMALL_LATTICE, TINY_KEYS, rows, train, weight_bytes, weight_gap
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Callback
from safetensors.torch import load_file

import tdtrain
from tdtrain.config.request import Request
from tdtrain.data.draws import Draw
from tdtrain.tasks import Occupancy
from tdtrain.training.optim import build_optimizer

EXACT = ["task=occupancy", *SMALL_LATTICE, "trainer.precision=64-true"]


def occupancy_task():
    return Occupancy(shape=[3, 4], n_val=11, n_test=7)


def test_training_equals_a_plain_pytorch_loop(tmp_path):
    train(tmp_path / "start", *EXACT, "trainer.max_steps=0")
    rules = ["optim.lr=0.01", "optim.weight_decay=0", "optim.warmup=0.25", "optim.betas=[0.9,0.98]"]
    train(
        tmp_path / "end", *EXACT, *rules, "optim=adamw", "scheduler=cosine", "trainer.gradient_clip_val=0.5"
    )
    model, task = tdtrain.load(tmp_path / "start"), occupancy_task()
    optimiser = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98))
    for step in range(12):
        batch = task.train_batch(Draw(0, step, 6))
        error = (model(batch.x, batch.present) - batch.y)[batch.present]
        optimiser.zero_grad()
        (error / task.description.output_scaling.std[0]).square().mean().backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        for p in model.parameters():
            p.grad *= min(1, 0.5 / norm)
        share = (step + 1) / 3 if step < 3 else (1 + math.cos(math.pi * (step - 3) / 9)) / 2
        optimiser.param_groups[0]["lr"] = 0.01 * share
        optimiser.step()
    last = torch.load(tmp_path / "end/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(
        {k: last[f"model.{k}"] for k in model.state_dict()}, model.state_dict(), rtol=0, atol=1e-8
    )


def test_accumulation_gives_the_step_of_one_large_batch(tmp_path):
    train(tmp_path / "large", *EXACT, "batch_size=6")
    train(tmp_path / "parts", *EXACT, "batch_size=2", "trainer.accumulate_grad_batches=3")
    train(tmp_path / "small", *EXACT, "batch_size=2")
    assert weight_gap(tmp_path / "large", tmp_path / "parts") < 1e-9
    assert weight_gap(tmp_path / "large", tmp_path / "small") > 1e-3


def test_a_seed_settles_the_run_and_zero_is_a_seed(tmp_path):
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        train(tmp_path / name, *SMALL_LATTICE, "model.dropout=0.2", f"seed={seed}")
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b") != weight_bytes(tmp_path / "c")


def test_scores_are_those_of_the_best_validation_weights(tmp_path):
    result = train(tmp_path, *EXACT, "optim.lr=1", "optim.warmup=1", "trainer.val_check_interval=1")
    curve = {int(row["step"]): float(row["val/mse"]) for row in rows(tmp_path)}
    assert result["best_step"] == min(curve, key=curve.get) < 12
    assert result["val"]["mse"] == pytest.approx(min(curve.values()))
    batch = occupancy_task().batch("test", torch.arange(7))
    y = batch.y[batch.present].double()
    error = tdtrain.load(tmp_path)(batch.x, batch.present)[batch.present].detach() - y
    mse = error.square().mean()
    expected = {"mse": mse, "mae": error.abs().mean(), "r2": 1 - mse / y.var(correction=0), "count": len(y)}
    assert result["test"] == pytest.approx({name: float(value) for name, value in expected.items()})


def test_the_average_of_the_weights_is_what_is_tested(tmp_path):
    assert (
        train(tmp_path, *SMALL_LATTICE, "optim=adamw", "scheduler=cosine", "optim.ema=0.9")["best_step"] == 12
    )
    last = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    tested = load_file(tmp_path / "model.safetensors")["head.weight"]
    assert torch.equal(tested, last["average.model.head.weight"])
    assert not torch.equal(tested, last["model.model.head.weight"])


def test_the_average_follows_its_recurrence(tmp_path, no_figures):
    class Recorder(Callback):
        def on_train_start(self, trainer, module):
            self.weights = [module.model.weights()["head.weight"]]

        def on_train_batch_end(self, trainer, module, *batch):
            self.weights.append(module.model.weights()["head.weight"])

    keys = TINY_KEYS | {"trainer": {"max_steps": 30, "precision": "64-true", "accelerator": "cpu"}}
    tdtrain.train(
        occupancy_task(), **keys, optim={"ema": 0.6}, callbacks=[recorder := Recorder()], out=tmp_path
    )
    average, *later = recorder.weights
    for step, weight in enumerate(later, 1):
        decay = min(0.6, step / (step + 9))  # the cap applies from step 14
        average = decay * average + (1 - decay) * weight
    stored = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(stored["average.model.head.weight"], average, rtol=0, atol=1e-14)
    assert (average - later[-1]).abs().max() > 1e-6


@pytest.mark.slow
def test_a_run_compiled_by_inductor_equals_an_eager_one(tmp_path):
    from torch._inductor import metrics

    arguments = [*SMALL_LATTICE, "model.n_layers=1", "trainer.precision=64-true", "trainer.max_steps=4"]
    if torch.__version__ < "2.13":  # it miscompiles the CPU's attention in float64
        arguments.append("mixer=conv")
    train(tmp_path / "eager", *arguments)
    torch._dynamo.reset()
    metrics.reset()
    train(tmp_path / "compiled", *arguments, "compile=true")
    assert metrics.generated_kernel_count > 0
    assert weight_gap(tmp_path / "eager", tmp_path / "compiled") < 1e-9


def test_bf16_training_is_scored_in_float32(tmp_path):
    result = train(tmp_path, *SMALL_LATTICE, "trainer.precision=bf16-mixed")
    assert result["best_step"] > 0
    assert load_file(tmp_path / "model.safetensors")["head.weight"].dtype == torch.float32


@pytest.mark.parametrize("mixer", ["s4d", "mamba"])
@pytest.mark.parametrize(("name", "position_rate"), [("adamw", 0.1), ("muon", 0.8)])
def test_state_space_parameters_have_their_own_rate_and_no_decay(mixer, name, position_rate):
    model = tdtrain.LatticeModel(tdtrain.Lattice((3, 4)), 1, 1, mixer=mixer, d_model=8)
    keys = {"task": "arrays", "optim": {"name": name, "lr": 0.1, "weight_decay": 0.5}}
    optimiser = build_optimizer(model, Request(keys).config().optim)
    rule = {
        p: (group["lr"], group["weight_decay"]) for group in optimiser.param_groups for p in group["params"]
    }
    dynamics = [p for name, p in model.named_parameters() if "log_" in name]
    assert {rule[p] for p in dynamics} == {(0.001, 0)}
    assert (rule[model.head.weight], rule[model.positions.tables[0]]) == ((0.1, 0.5), (position_rate, 0))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(n=st.integers(1, 30), size=st.integers(1, 40), world=st.integers(1, 4), seed=st.integers(0, 9))
def test_each_pass_takes_every_sample_once_however_it_is_shared(n, size, world, seed):
    steps = [Draw(seed, step, size).samples(n) for step in range(-(-2 * n // size))]
    for one_pass in torch.cat(steps)[: 2 * n].view(2, n):
        assert sorted(one_pass.tolist()) == list(range(n))
    shares = [Draw(seed, 0, size, slice(rank, None, world)).samples(n) for rank in range(world)]
    assert sorted(torch.cat(shares).tolist()) == sorted(steps[0].tolist())
