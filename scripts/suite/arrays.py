"""Samples in arrays, and in folders that tdtrain reads itself."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from problem import Keys, Outcome, Problem, Rival, as_error, with_task
from scipy.ndimage import zoom
from torch import Tensor, nn

import tdtrain


@dataclass
class Samples(Problem):
    """Inputs have their channels last."""

    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray
    metric: str
    """`error rate`, `RMSE` or `relative L2`."""
    rivals: dict[str, Rival]
    task: Keys = field(default_factory=dict)

    @property
    def least_error(self) -> float:
        return 1 / len(self.test_y) if self.metric == "error rate" else 0.0

    def error(self, predicted: np.ndarray) -> float:
        if self.metric == "error rate":
            return float((predicted != self.test_y).mean())
        errors, y = (part.reshape(len(part), -1) for part in (predicted, self.test_y))
        errors = errors - y
        if self.metric == "RMSE":
            return float(np.sqrt(np.square(errors).mean()))
        return float((np.linalg.norm(errors, axis=1) / np.linalg.norm(y, axis=1)).mean())

    def without_test(self) -> Self:
        """The last quarter, of each class if there are classes."""
        strata = self.y if self.metric == "error rate" else np.zeros(len(self.y))
        rows = (np.flatnonzero(strata == stratum) for stratum in np.unique(strata))
        held = np.isin(np.arange(len(self.y)), np.concatenate([own[len(own) * 3 // 4 :] for own in rows]))
        return replace(self, x=self.x[~held], y=self.y[~held], test_x=self.x[held], test_y=self.y[held])

    def solved(self, keys: Keys, out: Path) -> tuple[tdtrain.Run, Outcome]:
        np.savez(out / "train.npz", x=self.x, y=self.y)
        np.savez(out / "test.npz", x=self.test_x, y=self.test_y)
        task = {"name": "arrays", "path": out / "train.npz", "test_path": out / "test.npz"} | self.task
        keys = with_task(
            {"model": "axial" if self.y.ndim > 2 else "vit"} | keys, **task, rank=self.x.ndim - 2
        )
        run = tdtrain.train(**keys, out=out / "run")
        return run, {"error": self.error(run.predict(self.test_x))}


@dataclass
class Folder(Problem):
    """The task splits the data, and scores it."""

    task: Keys
    metric: str
    rivals: dict[str, Rival]
    split: str = "test"

    def without_test(self) -> Self:
        return replace(self, split="val")

    def solved(self, keys: Keys, out: Path) -> tuple[tdtrain.Run, Outcome]:
        run = tdtrain.train(**with_task(keys, **self.task), out=out)
        return run, {"error": as_error(run.result[self.split], run.result["metric"])}


def svm(problem: Samples, seconds: float) -> Outcome:
    """On the flat samples or on their differences, with the settings that cross-validation chooses."""
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, StandardScaler
    from sklearn.svm import SVC, SVR

    x, test_x = (part.reshape(len(part), -1).astype(float) for part in (problem.x, problem.test_x))
    is_labelled = problem.metric == "error rate"
    model = make_pipeline(FunctionTransformer(), StandardScaler(), SVC() if is_labelled else SVR())
    step = model.steps[-1][0]
    choices = {
        "functiontransformer__func": [None, np.diff],
        f"{step}__C": [1, 10, 100, 1000],
        f"{step}__gamma": [factor / x.shape[1] for factor in (0.01, 0.1, 1)],
    }
    some = np.random.default_rng(0).permutation(len(x))[:1000]  # an SVM's time grows with the square
    search = GridSearchCV(model, choices, cv=3, refit=False).fit(x[some], problem.y[some])
    model.set_params(**search.best_params_).fit(x, problem.y)
    return {"error": problem.error(model.predict(test_x)), "setting": str(search.best_params_)}


def stencil_ridge(problem: Samples, reach: int, penalty: float, local: bool) -> float:
    """Corrects a spline from the coarse cells round each one. If `local`, each place has its own weights."""
    factor = problem.y.shape[1] // problem.x.shape[1]

    def prepared(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = np.pad(x[..., 0], [(0, 0), (reach, reach), (reach, reach)], "edge")
        stencils = np.lib.stride_tricks.sliding_window_view(padded, (2 * reach + 1,) * 2, (1, 2))
        smooth = np.stack([zoom(own[..., 0], factor, mode="nearest", grid_mode=True) for own in x])
        inputs = stencils.reshape(*x.shape[:3], -1) - x
        return np.concatenate([inputs, np.ones_like(x)], -1).astype(float), smooth

    def blocks(fine: np.ndarray) -> np.ndarray:
        cells = fine.reshape(len(fine), -1, factor, fine.shape[2] // factor, factor).swapaxes(2, 3)
        return cells.reshape(*cells.shape[:3], -1)

    (x, smooth), (test_x, test_smooth) = prepared(problem.x), prepared(problem.test_x)
    y, place = blocks(problem.y[..., 0] - smooth), "ij" if local else ""
    gram, products = (np.einsum(f"nija,nijb->{place}ab", x, part, optimize=True) for part in (x, y))
    size = np.einsum("...aa", gram).mean() / gram.shape[-1]
    weights = np.linalg.solve(gram + penalty * size * np.eye(gram.shape[-1]), products)
    found = np.einsum(f"nija,{place}ab->nijb", test_x, weights, optimize=True)
    found = found.reshape(*found.shape[:3], factor, factor).swapaxes(2, 3).reshape(test_smooth.shape)
    return problem.error(test_smooth + found)


class SmallCNN(nn.Module):
    """Three convolutions with batch norm and pooling. Series end in a mean, and pictures stay spatial."""

    def __init__(self, lattice: tdtrain.Lattice, d_input: int, d_output: int) -> None:
        super().__init__()
        conv, norm, pool = (
            getattr(nn, f"{kind}{lattice.rank}d") for kind in ("Conv", "BatchNorm", "MaxPool")
        )
        kernel, left = (9, 1) if lattice.rank == 1 else (3, 3)
        layers: list[Any] = []
        for before, after in ((d_input, 24), (24, 48), (48, 64)):
            layers += [
                conv(before, after, kernel, padding="same"),
                norm(after),
                nn.ReLU(),
                pool(2, ceil_mode=True),
            ]
        mean = getattr(nn, f"AdaptiveAvgPool{lattice.rank}d")(left)
        self.layers = nn.Sequential(*layers, mean, nn.Flatten(), nn.Linear(64 * left**lattice.rank, d_output))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.movedim(-1, 1))
