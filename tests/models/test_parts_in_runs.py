"""Windows, scans, hybrids, stages, tubelets, conditions and a whole model's mixer, through the commands."""

import pytest
import torch
import yaml
from commands import command, config_of
from torch import nn

import tdtrain
from tdtrain import UsageError
from tdtrain.cli.main import main
from tdtrain.config.candidates import line_up
from tdtrain.mixers import GRU, LSTM, MIXERS, Attention, Mamba
from tdtrain.tasks import Datasets

FIELD = {"name": "diffusion", "shape": [4, 6], "frames": 4, "rollout": 1, "n_val": 4, "n_test": 4}
SUMS = {"name": "cumsum", "shape": [3, 4], "n_val": 4, "n_test": 4}
EVERYTHING = {
    **{"name": "window", "window": 2, "scan": "hilbert", "mixers": ["gru", "attention"], "stages": [1, 1]},
    **{"time_patch": 2, "norm": "rms", "mlp": "swiglu", "drop_path": 0.3, "d_model": 8},
}
PARTS = """
from torch import nn

class Pointwise(nn.Linear):
    def __init__(self, d_model):
        super().__init__(d_model, d_model)
"""

pytestmark = pytest.mark.usefixtures("no_figures")


class Serial(nn.Module):
    def __init__(self, d_input, d_output, mixer, d_model):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(d_input, d_model), mixer(d_model), mixer(), nn.Linear(d_model, d_output)
        )

    def forward(self, x):
        return self.layers(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])


def train(task=SUMS, steps=4, **keys):
    return tdtrain.train(task, trainer={"max_steps": steps}, **{"batch_size": 4} | keys)


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


def mixers_of(network):
    return [type(part) for part in network.modules() if type(part) in MIXERS.values()]


def signed(count, seed):
    """The target is the input times the condition, so that it cannot be told without."""
    rng = torch.Generator().manual_seed(seed)
    x, signs = (
        torch.randn(count, 4, 4, 1, generator=rng),
        torch.randint(2, (count, 1), generator=rng) * 2.0 - 1,
    )
    return [{"x": x, "y": x * sign, "condition": sign} for x, sign in zip(x, signs, strict=True)]


def test_a_run_with_every_part_resumes_exactly_and_reloads(stop_at):
    whole = train(FIELD, model=EVERYTHING, out="whole")
    stop_at(2)
    with pytest.raises(tdtrain.Interrupted):
        train(FIELD, model=EVERYTHING, out="stopped")
    assert weights(tdtrain.train(out="stopped")) == weights(whole)
    assert mixers_of(tdtrain.load("whole")) == [GRU, Attention, GRU]
    assert whole.config["model"]["n_layers"] == 2
    assert whole.evaluate()["test"] == pytest.approx(whole.result["test"])
    with pytest.raises(UsageError, match="mixers was"):
        tdtrain.train(out="whole", model={"mixers": ["lstm", "attention"]})


@pytest.mark.slow
def test_a_samples_condition_reaches_the_model():
    def run(**model):
        task = Datasets(signed(64, 0), signed(16, 1), signed(16, 2))
        return train(task, 60, model={"name": "window", "window": 2, "n_layers": 1} | model, batch_size=8)

    told, untold = run(d_condition=1), run()
    assert told.result["test"]["count"] == 16 * 16  # a target that equals its input is no copy of another
    assert told.result["test"]["mse"] < 0.2 < 0.7 < untold.result["test"]["mse"]
    new = signed(4, 3)
    assert (torch.as_tensor(told.predict(new)) - torch.stack([sample["y"] for sample in new])).std() < 0.5


def test_a_condition_that_the_task_lacks_is_refused():
    with pytest.raises(UsageError, match="needs a `condition`"):
        train(model={"d_condition": 2})


def test_stages_give_the_depth_over_a_tasks_own():
    assert config_of("task=impute", "task.path=x.csv", "model.stages=[1,2]").shown()["model"]["n_layers"] == 3
    with pytest.raises(UsageError, match="n_layers cannot be obeyed"):
        train(model={"stages": [1, 2], "n_layers": 2})


def test_a_list_of_mixers_takes_the_keys_of_the_chosen_one_and_refuses_another():
    run = train(
        model={"mixers": ["mamba", "gru"], "d_model": 8}, mixer={"name": "mamba", "d_state": 3}, steps=0
    )
    assert [part.first.sizes[1] for part in run.model.modules() if isinstance(part, Mamba)] == [3, 3]
    assert mixers_of(train(mixer=[LSTM, "gru"], steps=0).model) == [LSTM, GRU, LSTM, GRU]
    with pytest.raises(UsageError, match="mixer cannot be obeyed"):
        train(model={"mixers": ["mamba", "gru"]}, mixer="lstm")


def test_a_list_of_mixers_that_names_code_needs_trust(tmp_path, stop_at, refused):
    (tmp_path / "parts.py").write_text(PARTS)
    keys = ["task.shape=[3,4]", "task.n_val=4", "task.n_test=4", "trainer.max_steps=3", "out=run"]
    stop_at(2)
    assert main(["train", "model.mixers=[parts.py:Pointwise,gru]", *keys]) == 143
    assert "trust_code" in refused("train", "out=run")
    command("train", "out=run", "trust_code=true")
    (tmp_path / "parts.py").unlink()
    with pytest.raises(UsageError, match="trust_code"):
        tdtrain.load("run")
    assert mixers_of(tdtrain.load("run", trust_code=True)) == [GRU, GRU]


def test_the_command_line_says_how_to_write_a_list_of_mixers(refused):
    assert "model.mixers=[mamba,attention]" in refused("train", "mixer=[mamba,attention]")


def test_a_whole_model_is_given_the_mixer():
    run = train(model=Serial, mixer={"name": "gru", "expand": 2}, out="run")
    assert yaml.safe_load((run.path / "config.yaml").read_text())["mixer"] == {"name": "gru", "expand": 2}
    network = tdtrain.load("run", trust_code=True)
    assert mixers_of(network) == [GRU, GRU]
    assert network.layers[1].first.cell.hidden_size == 32
    assert mixers_of(train(init_from="run", trust_code=True, steps=0).model) == [GRU, GRU]
    assert mixers_of(train(model=Serial, init_from="run", steps=0).model) == [GRU, GRU]
    assert mixers_of(train(model=Serial, steps=0).model) == [Attention, Attention]
    with pytest.raises(UsageError, match="mixer has no effect"):
        train(model=nn.Linear(1, 1), mixer="gru")


def test_a_whole_models_own_default_stands_until_a_mixer_is_chosen():
    class Modest(Serial):
        def __init__(self, d_input, d_output, mixer=lambda d_model=32: LSTM(d_model)):
            super().__init__(d_input, d_output, mixer, 32)

    run = train(model=Modest, steps=0)
    assert run.config["mixer"] is None and mixers_of(run.model) == [LSTM, LSTM]
    with pytest.raises(UsageError, match="must give the width"):
        train(model=Modest, mixer="gru")


def test_a_whole_model_and_a_hybrid_join_an_ablation():
    assert [name.rpartition("/")[2] for name in line_up(None, {"model": Serial}, ())] == sorted(MIXERS)
    hybrid = {"model": "window", "mixer": ["mamba", "attention"]}
    assert [*line_up([hybrid, "window"], {}, ())] == ["window/mamba+attention", "window/attention"]
    assert [*line_up(None, hybrid, ())] == ["window/mamba+attention"]


@pytest.mark.slow
def test_the_parts_are_costed_and_compared():
    candidates = {
        "plain": {"model": {"name": "flatten", "d_model": 16}},
        "everything": {"model": {key: value for key, value in EVERYTHING.items() if key != "d_model"}},
        "own": {"model": Serial, "mixer": "gru"},
    }
    keys = {"task": FIELD, "candidates": candidates, "batch_size": 4}
    costs = tdtrain.cost(**keys | {"candidates": candidates | {"told": {"model": {"d_condition": 2}}}})
    assert (costs["tokens"] / costs["tokens"].max()).tolist() == pytest.approx([1, 0.5, 1, 1], abs=0.01)
    assert (costs["flops"] > 0).all()
    found = tdtrain.compare(**keys, trainer={"max_steps": 2}, seeds=1, lrs=0.01, jobs=1)
    assert {*found.table.query("kind == 'candidate'")["name"]} == candidates.keys()
