"""Flow matching (Lipman et al., 2023) on small grey images with class labels, as a module of your own.

python flow_matching.py zalando-datasets/fashion_mnist runs/flow    # or a folder of Parquet files
"""

import sys

import datasets
import lightning
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import tdtrain

FREQUENCIES = 8  # of the waves that tell the model the time


class FlowMatching(lightning.LightningModule):
    """Learns the velocity that carries noise, at time 0, along a straight line to an image, at time 1."""

    def __init__(self, side=28, n_classes=10):
        super().__init__()
        self.side, self.n_classes = side, n_classes
        dit = {"d_condition": 2 * FREQUENCIES + n_classes, "norm": "rms", "mlp": "swiglu"}
        self.net = tdtrain.LatticeModel(
            tdtrain.Lattice((side, side)), 1, 1, "flatten", patch=4, overlap=1, **dit
        )

    def forward(self, x, time, label):
        angles = time[:, None] * torch.arange(1, FREQUENCIES + 1, device=x.device) * torch.pi / 2
        condition = torch.cat([angles.sin(), angles.cos(), F.one_hot(label, self.n_classes)], 1)
        return self.net(x, condition=condition)

    def loss(self, images, label, generator=None):
        noise = torch.randn(images.shape, generator=generator).to(images)
        time = torch.rand(len(images), generator=generator).to(images)
        on_the_way = torch.lerp(noise, images, time.view(-1, 1, 1, 1))
        return F.mse_loss(self(on_the_way, time, label), images - noise)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        # With the same noise each time, so that only the weights move the score.
        self.log("val/loss", self.loss(*batch, torch.Generator().manual_seed(batch_idx)))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.004, self.trainer.max_steps, pct_start=0.1
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    @torch.no_grad()
    def sample(self, label, steps=32):
        x = torch.randn(len(label), self.side, self.side, 1, device=self.device)
        for time in torch.arange(steps, device=self.device) / steps:
            x += self(x, time.expand(len(x)), label.to(self.device)) / steps
        return x


class Pictures(lightning.LightningDataModule):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def setup(self, stage):
        rows = datasets.load_dataset(self.path, split="train").with_format("numpy")[:]
        images = torch.tensor(np.stack(rows["image"])).unsqueeze(-1) / 127.5 - 1
        self.images, self.labels, self.cut = images, torch.tensor(rows["label"]), len(images) // 20

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.images[self.cut :], self.labels[self.cut :]), 64, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.images[: self.cut], self.labels[: self.cut]), 256)


def main(path, out, steps=4000):
    run = tdtrain.train(
        module=FlowMatching(), datamodule=Pictures(path), trainer={"max_steps": int(steps)}, out=out
    )
    torch.manual_seed(0)
    images = run.module.sample(torch.arange(10).repeat(4)).cpu()  # a column for each class
    sheet = images.view(4, 10, 28, 28).transpose(1, 2).reshape(4 * 28, 10 * 28)
    plt.imsave(run.path / "samples.png", sheet, cmap="gray", vmin=-1, vmax=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
