"""A user's own code, on the import path."""

import signal

import torch
from lightning import Callback
from torch import nn

from tdtrain.tasks import Cumsum


def small_task(**options):
    return Cumsum(**{"shape": (3, 4), "n_val": 11, "n_test": 7} | options)


def samples(n, seed=0, shape=(3, 4)):
    x = torch.randn(n, *shape, 1, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(x, 2 * x + 1)


class Pointwise(nn.Module):
    def __init__(self, d_input=1, d_output=1, d_model=8, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(d_input, d_model), nn.Tanh(), nn.Dropout(dropout), nn.Linear(d_model, d_output)
        )

    def forward(self, x):
        return self.layers(x)


class SignalAt(Callback):
    """Sends SIGTERM during a step, once for each that is left in `steps`."""

    def __init__(self, *steps, number=signal.SIGTERM):
        self.steps, self.number = set(steps), number

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step + 1 in self.steps:
            self.steps.remove(trainer.global_step + 1)
            signal.raise_signal(self.number)


class Marker(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_start(self, trainer, module):
        with open(self.path, "a") as file:  # noqa: PTH123
            file.write("ran\n")


def largest_error(prediction, target):
    return (prediction - target).abs().max()
