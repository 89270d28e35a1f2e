"""FLOPs a second, against a clock that takes a second for each batch."""

import lightning
import pytest
import torch
from commands import TINY_KEYS, weight_bytes
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import tdtrain
from tdtrain.training import throughput


class Rows(list):
    def log_metrics(self, row, step):
        self.append(row | {"step": step})


class Twice(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"net": nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5))})
        self.seconds = 0

    def training_step(self, batch, index):
        self.seconds += 1
        return self.parts["net"](self.parts["net"](batch)).square().mean()

    def validation_step(self, batch, index):
        self.seconds += 100

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("stated", [None, 1000])
def test_any_modules_rate_and_share_of_the_peak(monkeypatch, stated):
    module, rows, loader = Twice(), Rows(), DataLoader(torch.randn(24, 5), 4)
    module.flops_per_batch = stated
    monkeypatch.setattr(throughput, "perf_counter", lambda: module.seconds)
    monkeypatch.setattr(throughput, "get_available_flops", lambda device, dtype: 4000)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=1,
        log_every_n_steps=2,
        val_check_interval=3,
        callbacks=throughput.Throughput([rows]),
        **quiet,
    )
    trainer.fit(module, loader, loader)
    flops = stated or 3 * 2 * (2 * 4 * 5 * 5)  # three passes, of two products
    assert rows == [{"flops_per_second": flops, "mfu": flops / 4000, "step": step} for step in (1, 3, 5)]
    assert module.parts["net"][1].num_batches_tracked == 12


def test_counting_leaves_the_weights_as_they_would_be(tmp_path, no_figures):
    keys = TINY_KEYS | {"task": {"name": "cumsum", "n_val": 4, "n_test": 4}}
    keys["model"] = keys["model"] | {"dropout": 0.3}
    counted = tdtrain.train(**keys, logger=CSVLogger(tmp_path, version=0), out="counted")
    assert "flops_per_second" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()
    assert weight_bytes(counted.path) == weight_bytes(tdtrain.train(**keys, out="plain").path)
