"""A whole project in one file: a model, a Dataset, a metric and a callback.

python project.py runs/waves 2    # on two processes; run it again after a kill, and it resumes
"""

import sys

import torch
from lightning import Callback
from torch import nn
from torch.utils.data import Dataset
from torchmetrics import MaxMetric

import tdtrain
from tdtrain.tasks import Datasets


class NoisyWaves(Dataset):
    """A noisy 12 × 12 wave and the clean one, channels last. The noise is fresh at each reading."""

    def __init__(self, size, seed):
        self.rates = torch.rand(size, 2, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.rates)

    def __getitem__(self, index):
        down, across = self.rates[index].unsqueeze(1) * torch.arange(12)
        wave = (down.unsqueeze(1) + across).sin().unsqueeze(-1)
        return wave + 0.5 * torch.randn(wave.shape), wave


class Denoiser(nn.Module):
    """tdtrain gives a class those of lattice, d_input, d_output and d_model that it takes."""

    def __init__(self, d_input, d_output, d_model):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(d_input, d_model, 5, padding=2),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Conv2d(d_model, d_output, 3, padding=1),
        )

    def forward(self, x):
        return self.layers(x.movedim(-1, 1)).movedim(1, -1)


class WorstError(MaxMetric):
    def update(self, prediction, target):
        super().update((prediction - target).abs())


class LogWeightNorm(Callback):
    """What a callback logs goes to metrics.csv, and to any other logger."""

    def on_validation_epoch_end(self, trainer, module):
        weights = nn.utils.parameters_to_vector(module.parameters())
        module.log("weight_norm", weights.norm(), sync_dist=True)


if __name__ == "__main__":
    run = tdtrain.train(
        Datasets(NoisyWaves(500, seed=0), NoisyWaves(50, seed=1), NoisyWaves(50, seed=2)),
        model={"_target_": Denoiser, "d_model": 16},
        metrics={"worst": WorstError()},
        callbacks=[LogWeightNorm()],
        trainer={"max_steps": 300, "val_check_interval": 50, "devices": int(sys.argv[2])},
        checkpoint={"every_n_steps": 20},
        out=sys.argv[1],
    )
    print(run.result["test"])
