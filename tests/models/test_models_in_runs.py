"""What a run makes of another lattice size, of a rival's absent cells, and of keys that it cannot obey."""

import pytest
import torch
from commands import command

import tdtrain
from tdtrain import Lattice, UsageError
from tdtrain.config.architecture import Architecture
from tdtrain.config.request import Request
from tdtrain.runs.migrate.architecture import upgraded
from tdtrain.tasks import Cumsum

TASK = {"name": "cumsum", "shape": [4, 4], "n_val": 4, "n_test": 4}
ONE_WAY = {"name": "axial", "d_model": 8, "n_layers": 2, "directions": "forward"}

pytestmark = pytest.mark.usefixtures("no_figures")


def train(task=TASK, steps=2, **keys):
    return tdtrain.train(task, trainer={"max_steps": steps}, batch_size=4, **keys)


def chosen(description, **keys):
    return Architecture.choose(Request(keys).config(), description).options


def test_a_generated_task_is_larger_unless_the_user_says_finer():
    description = Cumsum().description
    assert chosen(description)["other_shape"] == chosen(description, model="unet")["other_shape"] == "larger"
    assert chosen(description, model={"other_shape": "finer"})["other_shape"] == "finer"
    assert chosen(description, model={"regrid": "starts"})["other_shape"] == "finer"


@pytest.mark.slow
def test_a_run_takes_a_larger_lattice_for_one_unless_told_otherwise():
    run, x = train(model=ONE_WAY, mixer="lstm", out="run"), torch.randn(2, 8, 8, 1)
    assert run.config["model"]["other_shape"] == "larger"
    corner, finer = run.predict(x[:, :4, :4]), run.predict(x, other_shape="finer")
    torch.testing.assert_close(run.predict(x)[:, :4, :4], corner)
    assert not torch.allclose(finer[:, :4, :4], corner, atol=1e-3)
    torch.testing.assert_close(tdtrain.load("run", lattice=Lattice((8, 8)), other_shape="finer")(x), finer)

    scores = {way: run.evaluate(shape=[8, 8], other_shape=way)["test"] for way in (None, "larger", "finer")}
    assert scores[None] == scores["larger"] != scores["finer"]
    with pytest.raises(UsageError, match="other_shape"):
        run.evaluate(other_shape="wider")

    grown = train(TASK | {"shape": [8, 8]}, init_from="run", optim={"lr": 0, "weight_decay": 0})
    assert [len(table) for table in grown.model.model.positions.tables] == [8, 8]
    torch.testing.assert_close(grown.model.model(x), tdtrain.load("run", lattice=Lattice((8, 8))).model(x))


def test_a_rival_gets_a_channel_for_absent_cells_and_can_start_from_one_without():
    dense = train(model={"name": "unet", "d_model": 4}, out="dense").model.model
    sparse = train(
        TASK | {"occupancy": 0.5}, init_from="dense", optim={"lr": 0, "weight_decay": 0}
    ).model.model
    assert sparse.mask_channel and not dense.mask_channel
    x = torch.randn(2, 4, 4, 1)
    torch.testing.assert_close(sparse(x), dense(x))


@pytest.mark.parametrize(
    ("model", "before", "added"),
    [
        (None, {"norm": "rms", "residual": 0}, {"norm": True, "residual": False, "other_shape": "finer"}),
        ("unet", {}, {"other_shape": "larger", "mask_channel": False}),
        ("fno", {}, {"other_shape": "finer", "mask_channel": False}),
        ("own.Net", {"norm": "rms"}, {}),
    ],
)
def test_a_stored_model_keeps_what_its_release_made_of_its_keys(model, before, added):
    assert upgraded({"model": model, "options": before})["options"] == before | added


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model": {"name": "flatten", "directions": "forward"}}, "model.directions"),
        ({"model": {"name": "kernel", "order": ["row"]}}, "model.order"),
        ({"model": "kernel", "mixer": "lstm"}, "mixer"),
        ({"model": {"name": "kernel", "mixers": {"row": "gru"}}}, "model.mixers"),
        ({"model": {"pool": "cls"}}, "model.pool"),
        ({"model": {"causal": False}}, "model.causal"),
        ({"model": {"norm": 1}}, "model.norm"),
        ({"model": {"trained_shape": [2, 2]}}, "model.trained_shape"),
    ],
    ids=str,
)
def test_a_run_refuses_a_given_key_that_its_model_cannot_obey(keys, named):
    with pytest.raises(UsageError, match=named):
        train(**keys)


def test_evaluate_says_what_it_made_of_another_shape(capsys):
    train(out="run")
    for override, meaning in [([], "larger"), (["model.other_shape=finer"], "finer")]:
        command("evaluate", "run=run", "task.shape=[5,5]", *override)
        assert f"model.other_shape  {meaning}" in capsys.readouterr().out
