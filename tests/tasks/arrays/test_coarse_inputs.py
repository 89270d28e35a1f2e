"""A coarse input with a fine target."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tdtrain
from tdtrain.errors import UsageError
from tdtrain.tasks import Arrays


def linear_fields(shape, factors, seed=0, n=200):
    """Each fine cell is a fixed mix of its own coarse cell and of the next one along the last axis."""
    rng = np.random.default_rng(seed)
    x = rng.normal(280, 3, size=(n, *shape))
    following = np.concatenate([x[..., 1:], x[..., -1:]], -1)
    share = np.tile(rng.random(factors), shape)
    own, other = (np.kron(part, np.ones((1, *factors))) for part in (x, following))
    return x[..., None], (own * share + other * (1 - share))[..., None]


@given(st.lists(st.tuples(st.integers(2, 4), st.integers(1, 3)), min_size=1, max_size=3), st.integers(0, 99))
@settings(max_examples=8, derandomize=True, deadline=None)
def test_the_stencil_finds_a_linear_map_of_any_rank(axes, seed):
    shape, factors = zip(*axes, (3, 2), strict=True) if len(axes) < 3 else zip(*axes[1:], (3, 2), strict=True)
    x, y = linear_fields(shape, factors, seed)
    task = Arrays(x=x, y=y, rank=len(shape))
    batch = task.batch("test", torch.arange(task.size("test")))
    assert task.description.lattice.shape == y.shape[1:-1]
    torch.testing.assert_close(task.baselines()["stencil"](batch), batch.y, atol=0.01, rtol=0)


def test_a_place_gets_weights_of_its_own_where_places_differ():
    x, y = linear_fields((4, 6), (2, 2))
    y[:, :2, :2] += 0.5 * (x[:, :1, :1] - 280)
    y[:, -1, -1] = np.nan
    task = Arrays(x=x, y=y)
    batch = task.batch("test", torch.arange(20))
    assert (task.baselines()["stencil"](batch) - batch.y)[:, :2, :2].abs().mean() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("model", ["axial", "unet"])
def test_a_run_corrects_the_stencil_and_takes_coarse_inputs_everywhere(tmp_path, model):
    x, y = (part[..., 0].astype("float32") for part in linear_fields((4, 6), (2, 3)))
    y += np.kron(np.abs(x - 280), np.ones((1, 2, 3), "float32"))
    run = tdtrain.train(Arrays(x=x, y=y), model=model, trainer={"max_steps": 150}, out=tmp_path / "run")
    assert run.result["test"]["mse"] < 0.5 * run.result["baselines"]["stencil"]["test"]["mse"]
    run = tdtrain.Run(run.path)
    predicted = run.predict(x[180:])
    assert np.square(predicted - y[180:]).mean() == pytest.approx(run.result["test"]["mse"], rel=1e-3)
    assert run.evaluate(x=x[180:], y=y[180:])["test"]["mse"] == pytest.approx(run.result["test"]["mse"])
    exported = torch.export.load(run.export(tmp_path / "model.pt2") or tmp_path / "model.pt2").module()
    np.testing.assert_allclose(
        exported(torch.tensor(x[180:, ..., None]))[..., 0].detach(), predicted, atol=1e-3
    )
    with pytest.raises(UsageError, match="upsamples"):
        run.predict(y[:2])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"time": True}, "finer grid"),
        ({"present": np.eye(4, 6) == 0}, "finer grid"),
        ({"symmetries": ["flip"]}, "task.symmetries"),
        ({"y": np.zeros((200, 9, 12, 1))}, "whole factors"),
    ],
)
def test_what_cannot_go_with_a_finer_target_is_refused(keys, message):
    x, y = linear_fields((4, 6), (2, 2))
    with pytest.raises(UsageError, match=message):
        Arrays(**{"x": x, "y": y} | keys)
