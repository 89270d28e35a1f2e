"""LightningModules and DataModules as users write them."""

import lightning
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset

import tdtrain


class Mine(tdtrain.LatticeModule):
    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self(batch.x, batch.present), batch.y)
        self.log("train/mine", loss)
        return loss


class Regressor(lightning.LightningModule):
    def __init__(self, lr=0.05, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))

    def forward(self, x):
        return self.net(x)

    def error(self, batch):
        x, y = batch
        return F.mse_loss(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.error(batch)

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val/loss": self.error(batch), "val/r2": 1 - self.error(batch)})

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.error(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/loss"}}


class Wrapper(lightning.LightningModule):
    """It is given a model, and leaves the scoring to the task."""

    def __init__(self, model):
        super().__init__()
        self.save_hyperparameters()
        self.model = model

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.model(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class TwoPlayers(Regressor):
    """Manual optimisation, with two steps for each batch."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.automatic_optimization, self.critic = False, nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        losses = (lambda: self.error(batch), lambda: self.critic(batch[1]).square().mean())
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.net, self.critic)]


class Points(Dataset):
    """With NumPy's noise, as an augmentation has."""

    def __init__(self, n, seed, shape=(), noise=0.0):
        self.x, self.noise = torch.randn(n, *shape, 2, generator=torch.Generator().manual_seed(seed)), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * np.random.randn(), self.x[index].sum(-1, keepdim=True)


class Stream(IterableDataset):
    def __init__(self, points):
        self.points = points

    def __iter__(self):
        return (self.points[index] for index in torch.randperm(len(self.points)))


class Sums(lightning.LightningDataModule):
    def __init__(self, shape=(), loader="shuffled"):
        super().__init__()
        self.shape, self.loader = tuple(shape), loader

    def setup(self, stage):
        self.train = Points(40, 0, self.shape, noise=0.05)

    def train_dataloader(self):
        if self.loader == "stream":
            return DataLoader(Stream(self.train), 8)
        generator = torch.Generator().manual_seed(5) if self.loader == "seeded" else None
        return DataLoader(
            self.train, 8, shuffle=True, generator=generator, num_workers=self.loader == "workers"
        )

    def val_dataloader(self):
        return DataLoader(Points(16, 1, self.shape), 8)

    def test_dataloader(self):
        return DataLoader(Points(16, 2, self.shape), 8)
