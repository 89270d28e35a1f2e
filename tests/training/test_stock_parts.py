"""Each callback of Lightning's and each scheduler of torch's, through train, kill, resume and extend."""

import inspect
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as stock
from own_parts import Pointwise
from torch.optim import lr_scheduler as schedulers

import tdtrain
from tdtrain.tasks import Arrays

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore")]
X = torch.randn(40, 3, 4, 1, generator=torch.Generator().manual_seed(0))


class Thaw(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.model.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.model.layers[0], optimizer)


CALLBACKS = {
    "BaseFinetuning": Thaw,
    "BatchSizeFinder": partial(stock.BatchSizeFinder, max_trials=2, steps_per_trial=1),
    "DeviceStatsMonitor": stock.DeviceStatsMonitor,
    "EarlyStopping": partial(stock.EarlyStopping, "val/loss", patience=3, min_delta=10),
    "EMAWeightAveraging": lambda: stock.EMAWeightAveraging(decay=0.5),
    "GradientAccumulationScheduler": partial(stock.GradientAccumulationScheduler, {1: 2}),
    "LambdaCallback": partial(stock.LambdaCallback, on_train_epoch_end=lambda trainer, module: None),
    "LearningRateFinder": partial(stock.LearningRateFinder, num_training_steps=25, early_stop_threshold=None),
    "LearningRateMonitor": stock.LearningRateMonitor,
    "ModelCheckpoint": partial(stock.ModelCheckpoint, monitor="val/loss", save_last=True),
    "ModelPruning": partial(stock.ModelPruning, "l1_unstructured", amount=0.2),
    "ModelSummary": stock.ModelSummary,
    "OnExceptionCheckpoint": partial(stock.OnExceptionCheckpoint, "saved"),
    "RichModelSummary": stock.RichModelSummary,
    "RichProgressBar": stock.RichProgressBar,
    "SpikeDetection": partial(stock.SpikeDetection, atol=1e6),
    "StochasticWeightAveraging": partial(
        stock.StochasticWeightAveraging, 0.01, swa_epoch_start=2, annealing_epochs=1
    ),
    "ThroughputMonitor": partial(stock.ThroughputMonitor, batch_size_fn=lambda batch: batch.size),
    "Timer": partial(stock.Timer, {"hours": 1}),
    "TQDMProgressBar": stock.TQDMProgressBar,
    "WeightAveraging": stock.WeightAveraging,
}
ABSTRACT = {"BackboneFinetuning", "BasePredictionWriter", "Callback", "Checkpoint", "ProgressBar"}


def in_turn(kind, optimizer, **options):
    parts = [schedulers.LinearLR(optimizer, total_iters=9), schedulers.ExponentialLR(optimizer, 0.9)]
    return kind(optimizer=optimizer, schedulers=parts, **options)


SCHEDULERS = {
    "ChainedScheduler": lambda optimizer: in_turn(schedulers.ChainedScheduler, optimizer),
    "SequentialLR": lambda optimizer: in_turn(schedulers.SequentialLR, optimizer, milestones=[9]),
    "ConstantLR": {"total_iters": 9},
    "CosineAnnealingLR": {},
    "CosineAnnealingWarmRestarts": {"T_0": 5},
    "CyclicLR": {"base_lr": 0.001, "max_lr": 0.02, "step_size_up": 3},
    "ExponentialLR": {"gamma": 0.5, "interval": "epoch"},
    "LambdaLR": {"lr_lambda": lambda step: 0.9**step},
    "LinearLR": {"total_iters": 9},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.9},
    "MultiStepLR": {"milestones": [3, 9]},
    "OneCycleLR": {"max_lr": 0.02},
    "PolynomialLR": {"total_iters": 30},
    "ReduceLROnPlateau": {"patience": 0, "threshold": 0.5},
    "StepLR": {"step_size": 3},
}
QUICK = {"EarlyStopping", "WeightAveraging", "OneCycleLR", "ReduceLROnPlateau"}


class Die(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *rest):
        if trainer.global_step == self.step:
            raise ZeroDivisionError


def train(name, out, epochs=4, dies_at=-1):
    keys = {"callbacks": [Die(dies_at), *([CALLBACKS[name]()] if name in CALLBACKS else [])]}
    if (options := SCHEDULERS.get(name)) is not None:
        keys["scheduler"] = (
            options if callable(options) else {"_target_": getattr(schedulers, name)} | options
        )
    keys |= {"model": Pointwise, "optim": "adamw", "batch_size": 8, "checkpoint": {"every_n_steps": 2}}
    return tdtrain.train(Arrays(x=X, y=2 * X + 1), trainer={"max_epochs": epochs}, out=out, **keys)


def outcome(run):
    weights = {name: value.tolist() for name, value in run.model.state_dict().items()}
    return weights, run.result["steps"], run.history["train/loss"].dropna().iloc[-1], run.result["test"]


def test_every_stock_part_is_listed():
    assert set(stock.__all__) - ABSTRACT <= CALLBACKS.keys()
    shipped = {name for name, kind in vars(schedulers).items() if inspect.isclass(kind) and "LR" in name}
    assert {name for name in shipped if not name.startswith(("_", "LRScheduler"))} <= SCHEDULERS.keys()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in (*CALLBACKS, *SCHEDULERS)
    ],
)
def test_it_ends_as_an_unbroken_run_does_or_is_refused_with_nothing_lost(name, tmp_path):
    if name in CALLBACKS and not hasattr(stock, name):
        pytest.skip("this Lightning does not have it")
    if name == "StochasticWeightAveraging" and torch.__version__ < (2, 10):
        pytest.skip("this torch puts a function in SWALR's state, so its checkpoint needs trust_code")
    try:
        whole = outcome(train(name, "whole"))
    except tdtrain.UsageError as refusal:
        assert name in str(refusal) and not (tmp_path / "whole").exists()
        return
    for step in (5, 7, 11):  # the checkpoints lie at an epoch's start, and within two
        with pytest.raises(ZeroDivisionError):
            train(name, "cut", dies_at=step)
    assert outcome(train(name, "cut")) == whole
    try:
        assert train(name, "cut", epochs=5).result["steps"] > whole[1]
    except tdtrain.UsageError:
        assert outcome(train(name, "cut")) == whole
