"""`cost` for several processes, which need not exist."""

import math
from contextlib import nullcontext

import lightning
import pytest
import torch
from torch import distributed
from torch.distributed import _functional_collectives as functional

import tdtrain
from tdtrain.costs import estimate
from tdtrain.costs.meter import MemoryMeter
from tdtrain.processes import call_on_devices

KEYS = {
    "task": {"name": "cumsum", "shape": [24, 22, 20], "n_val": 1, "n_test": 1},
    "model": {"name": "axial", "d_model": 32, "n_layers": 3},
    "mixer": "attention",
    "batch_size": 1,
}


def plan(trainer, **keys):
    return tdtrain.cost(**KEYS | keys, trainer=trainer)


class Measured(lightning.Callback):
    """The tensors and the all-to-all traffic of the second step, on the process that has most."""

    def on_train_batch_start(self, trainer, *arguments):
        self.sent, self.exchange = 0, functional.all_to_all_single

        def counted(rows, received, sent, group):
            self.sent += (sum(sent) - sent[group.rank()]) * rows[0].nbytes
            return self.exchange(rows, received, sent, group)

        functional.all_to_all_single = counted
        self.meter = MemoryMeter().__enter__()

    def on_after_backward(self, trainer, module):
        self.meter.__exit__(None, None, None)
        functional.all_to_all_single = self.exchange
        weights = sum(weight.nbytes for weight in module.parameters())
        ring = 2 * weights * (1 - 1 / trainer.world_size)
        self.most = torch.tensor([self.meter.peak + 5 * weights, self.sent + ring])
        distributed.all_reduce(self.most, distributed.ReduceOp.MAX)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_a_plan_is_within_a_tenth_of_the_real_run(count, monkeypatch):
    trainer = {"name": "cpu", "devices": count, "lattice_parallel": count, "max_steps": 2}

    def job():
        tdtrain.train(**KEYS, trainer=trainer, callbacks=[measured := Measured()], out="run")
        return measured.most.tolist()

    real = call_on_devices(job, count, 1)
    monkeypatch.setattr(estimate, "PROBE_BYTES", 3e6)
    (row,) = plan(trainer).itertuples()
    assert row.extrapolated
    assert [row.tensor_memory, row.sent_bytes] == pytest.approx(real, rel=0.1)


def test_gpus_that_are_not_here_can_be_planned_for(monkeypatch):
    monkeypatch.setattr(estimate, "PROBE_BYTES", 3e6)
    large = {"task": {"name": "cumsum", "shape": [256, 256, 256]}}
    eight, many = (plan({"name": "gpu", "lattice_parallel": count}, **large) for count in (8, 64))
    assert (many.attrs["processes"], many.attrs["device"]) == (64, "cuda")
    assert many.peak_memory[0] < eight.peak_memory[0] < 80e9
    assert many.sent_bytes[0] / eight.sent_bytes[0] == pytest.approx(63 / 64**2 / (7 / 8**2), rel=0.05)
    assert math.isnan(many.step_seconds[0]) or torch.cuda.is_available()


def test_sharded_weights_take_less_memory_and_more_traffic():
    keys = {"task": {"name": "cumsum", "shape": [2, 2]}, "model": {"name": "axial", "d_model": 128}}
    plain, sharded = (
        plan({"name": "cpu", "devices": 8, "strategy": name}, **keys) for name in ("ddp", "fsdp")
    )
    size = 4 * plain.parameters[0]
    assert plain.sent_bytes[0] == pytest.approx(2 * size * 7 / 8)
    assert sharded.sent_bytes[0] == pytest.approx(3 * size * 7 / 8, rel=0.01)
    assert sharded.tensor_memory[0] < plain.tensor_memory[0] / 2


def test_a_refusal_names_the_least_split_that_would_fit(monkeypatch):
    monkeypatch.setattr(estimate, "PROBE_BYTES", 3e6)
    room = plan({"name": "cpu"}).tensor_memory[0] / 2.5
    monkeypatch.setattr(estimate, "free_memory", lambda device: room)
    with pytest.raises(tdtrain.UsageError, match=r"lattice_parallel=(\d+)") as refusal:
        tdtrain.train(**KEYS, trainer={"max_steps": 1})
    least = int(str(refusal.value).split("lattice_parallel=")[1].split()[0])
    needs = [
        plan({"name": "cpu", "lattice_parallel": count}).tensor_memory[0] for count in (least - 1, least)
    ]
    assert needs[1] <= room < 1.1 * needs[0]


def test_skipping_the_products_changes_no_figure_of_a_plan(monkeypatch):
    monkeypatch.setattr(estimate, "PROBE_SECONDS", 1e6)
    figures = ["flops", "tensor_memory", "sent_bytes"]
    keys = {"task": {"name": "cumsum", "shape": [6, 20], "occupancy": 0.5}}
    skipped = plan({"name": "gpu", "lattice_parallel": 2}, **keys)[figures]
    monkeypatch.setattr("tdtrain.costs.probe.WithoutProducts", nullcontext)
    assert plan({"name": "gpu", "lattice_parallel": 2}, **keys)[figures].equals(skipped)
