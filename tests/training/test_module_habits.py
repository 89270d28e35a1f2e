"""What LightningModules and DataModules in the wild do, and the usual examples do not."""

import math
from pathlib import Path

import pytest
import torch
from commands import TINY_KEYS
from own_modules import Mine, Points, Regressor, Sums
from own_parts import Pointwise, SignalAt, small_task
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import tdtrain

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore::UserWarning")]


class Plain(Regressor):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def train(module, steps=15, datamodule=Sums, **keys):
    return tdtrain.train(module=module, datamodule=datamodule, trainer={"max_steps": steps}, **keys)


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
def test_weights_that_a_hook_builds_are_loaded_again(hook):
    def build(self, stage=None):
        self.head = getattr(self, "head", None) or nn.Linear(1, 1)

    late = type("Late", (Plain,), {hook: build, "forward": lambda self, x: self.head(self.net(x))})
    run, (x, y) = train(late), Points(16, 2)[:]
    opened = tdtrain.Run(run.path, trust_code=True).module
    assert F.mse_loss(opened(x), y).item() == pytest.approx(run.result["test"]["loss"])


class Downloads(Sums):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def prepare_data(self):
        if not (file := Path(self.root, "points.txt")).exists():
            file.write_text("1 2 3")


def test_a_download_is_no_change_of_the_data_but_a_later_edit_is():
    Path("data").mkdir()
    keys = {"datamodule": {"_target_": Downloads, "root": "data"}, "out": "run"}
    with pytest.raises(tdtrain.Interrupted):
        train(Plain, **keys, callbacks=[SignalAt(3)])
    assert train(Plain, **keys).result["steps"] == 15
    Path("data/points.txt").write_text("4 5 6 7")
    with pytest.raises(tdtrain.UsageError, match="datamodule"):
        train(Plain, 20, **keys)


@pytest.mark.parametrize("name", ["val_loss", "valid/loss", "loss/valid", "loss_val"])
def test_any_spelling_of_the_validation_loss_picks_the_weights_and_a_test_loss_does_not(name):
    class Spelled(Plain):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"test_loss": float(self.global_step), name: abs(self.global_step - 10.0)})

    result = train(Spelled).result
    assert (result["best_step"], result["val"]) == (10, {"loss": 0})


def test_of_several_loaders_the_first_one_gives_the_score():
    class Twice(Plain):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val/loss", abs(self.global_step - (10.0, 15.0)[dataloader_idx]))

    class Two(Sums):
        def val_dataloader(self):
            return [DataLoader(Points(8, seed), 8) for seed in (1, 3)]

    result = train(Twice, datamodule=Two).result
    assert (result["best_step"], result["val"]["loss"], result["val"]["loss/dataloader_idx_1"]) == (10, 0, 5)


def test_a_monitored_metric_may_be_undefined_at_first_but_a_loss_may_not():
    class Early(Plain):
        def validation_step(self, batch, batch_idx):
            value = {5: math.nan, 10: 0.9}.get(self.global_step, 0.5)
            self.log_dict({"val/r2": value, "val/loss": value})

    assert train(Early, monitor="val/r2").result["best_step"] == 10
    with pytest.raises(tdtrain.Diverged, match="the learning rate"):
        train(Early)


def test_a_subclasss_own_rate_is_the_one_in_the_config():
    class Slow(tdtrain.LatticeModule):
        def __init__(self, model):
            super().__init__(model)
            self.lr = 1e-5

    run = tdtrain.train(small_task(), module=Slow, **TINY_KEYS)
    assert run.config["optim"]["lr"] == pytest.approx(run.history["lr"].max()) == 1e-5
    with pytest.raises(tdtrain.UsageError, match="its own `lr`"):
        tdtrain.train(small_task(), module=Slow, optim={"lr": 0.1})


@pytest.mark.parametrize("first", [7, 10], ids=["within an epoch", "at its end"])
def test_an_extended_run_goes_on_with_the_next_batch(first):
    train(Plain, first, out="extended")
    runs = train(Plain, 18, out="extended"), train(Plain, 18)
    last = [torch.load(run.path / "checkpoints/last.ckpt")["state_dict"] for run in runs]
    torch.testing.assert_close(*last, rtol=0, atol=0)


def test_the_schedule_moves_under_manual_optimisation():
    rates = {True: [], False: []}

    class Stepping(Mine):
        def __init__(self, model, automatic):
            super().__init__(model)
            self.automatic_optimization = automatic

        def configure_optimizers(self):
            parts, seen = super().configure_optimizers(), rates[self.automatic_optimization]
            parts["optimizer"].register_step_post_hook(lambda own, *_: seen.append(own.param_groups[0]["lr"]))
            return parts

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if not self.automatic_optimization:
                self.zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

    for automatic in rates:
        module = {"_target_": Stepping, "automatic": automatic}
        tdtrain.train(small_task(), module=module, model=Pointwise, optim="adamw", trainer={"max_steps": 12})
    assert rates[False] == rates[True] and rates[True][-1] < max(rates[True])


def test_a_subclass_finds_the_parts_of_a_plain_batch_by_name(recwarn):
    class Lifted(Sums):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0], batch[1] + 100

    run = train(Mine, 3, Lifted((3, 4)), model=TINY_KEYS["model"])
    assert run.result["test"]["mae"] > 90
    assert not [warning for warning in recwarn if "overridden" in str(warning.message)]
