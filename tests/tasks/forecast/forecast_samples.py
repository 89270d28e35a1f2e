"""Small tables and runs that the forecasting tests share."""

import numpy as np
import pandas as pd
import torch

from tdtrain.cli.main import main
from tdtrain.tasks.forecast.table import Table

COLUMNS = {"time": "date", "axes": ["shop"], "target": "sales"}
TOGETHER = {"mix": True, "smoothing": False}
QUICK = ["model=axial", "trainer.max_steps=12", "trainer.val_check_interval=6", "model.d_model=8"]


def sales(shops=("a", "b", "c"), steps=60, frequency="D", seed=0):
    rng = np.random.default_rng(seed)
    dates = pd.date_range("2021-01-04", periods=steps, freq=frequency)
    table = pd.MultiIndex.from_product([dates, shops], names=["date", "shop"]).to_frame(index=False)
    walks = rng.normal(size=(steps, len(shops))).cumsum(0) + 50 * np.arange(1, len(shops) + 1)
    return table.assign(sales=walks.ravel().round(2))


def task_of(folder, table, name="data.csv", **options):
    """`table` is a data frame, or a file's text or bytes. A sample has all the series."""
    path = folder / name
    if isinstance(table, pd.DataFrame):
        table.to_csv(path, index=False)
    else:
        path.write_bytes(table.encode() if isinstance(table, str) else table)
    return Table(path=str(path), **COLUMNS | TOGETHER | options)


def whole(task, split):
    return task.batch(split, torch.arange(task.size(split)))


def scores(task, prediction, batch):
    tallies = task.objective.tally(prediction, batch)
    counts = {name: int(tally.n.sum()) for name, tally in tallies.items()}
    means = {name: float(tally.total.sum() / tally.n.sum()) for name, tally in tallies.items()}
    return task.objective.summarise(means, counts) | {"count": counts["mse"]}


def baseline_scores(task, name, split="test"):
    batch = whole(task, split)
    return scores(task, task.baselines()[name](batch), batch)


def random_network(description):
    """Stands in for a trained model: each cell's output depends on its inputs and on its place."""
    shape = (*description.lattice.shape, description.d_input, description.d_output)
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return lambda x, present: (x.unsqueeze(-2) @ weights).squeeze(-2) / 10


def succeed(*arguments):
    assert main([str(each) for each in arguments]) == 0
