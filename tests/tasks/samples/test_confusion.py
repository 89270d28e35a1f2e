"""The confusion matrix of a classification."""

import numpy as np
import pandas as pd
import pytest
import torch

from tdtrain.tasks import Arrays
from tdtrain.tasks.samples import class_scores


@pytest.mark.parametrize("most", [30, 2])
def test_it_counts_each_pair_and_gathers_the_classes_with_the_fewest_errors(monkeypatch, most):
    monkeypatch.setattr(class_scores, "MOST_SHOWN", most)
    names, rng = np.array(["$a$", "b", "c", "d"]), np.random.default_rng(0)
    task = Arrays(x=rng.normal(size=(400, 4, 1)), y=names[rng.integers(4, size=400)])
    batch = task.batch("test", torch.arange(task.size("test")))
    plot = task.findings(lambda batch: batch.x[..., 0], 7).figures["confusion"].axes[0]
    expected = pd.crosstab(batch.y.numpy(), batch.x[..., 0].argmax(-1).numpy()).to_numpy()
    if most == 2:
        worst = np.sort(np.argsort(expected.diagonal() - expected.sum(1), kind="stable")[:2])
        groups = np.eye(3)[[worst.tolist().index(i) if i in worst else 2 for i in range(4)]]
        expected = groups.T @ expected @ groups
    else:
        assert plot.get_yticklabels()[0].get_text() == r"\$a\$"
    shown = np.zeros_like(expected)
    for text in plot.texts:
        shown[text.get_position()[::-1]] = int(text.get_text())
    np.testing.assert_array_equal(shown, expected)
