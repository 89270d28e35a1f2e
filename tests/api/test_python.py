"""`tdtrain.train`, `compare`, `cost` and `Run`, as a script or a notebook calls them."""

import inspect
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from commands import ROOT, SMALL_LATTICE, TINY_KEYS, contents, train, weight_bytes, write_fields
from lightning import Callback
from own_parts import Pointwise, SignalAt, samples, small_task
from torch import nn

import tdtrain
from tdtrain.tasks import Arrays, Cumsum, Datasets, Grid, Table

pytestmark = pytest.mark.usefixtures("no_figures")
SHORT = {"trainer": {"max_steps": 6, "accelerator": "cpu"}}


def test_a_frame_trains_predicts_and_reopens(frame):
    class Counter(Callback):
        steps = 0

        def on_train_batch_end(self, *arguments):
            self.steps += 1

    task, counter = Table(frame, time="month", axes=["store"], target="units", horizon=12), Counter()
    run = tdtrain.train(
        task, model="axial", mixer="lstm", trainer={"max_steps": 30}, callbacks=[counter], out="runs/a"
    )
    assert (run.path, counter.steps) == (Path("runs/a"), 30)
    assert run.result == json.loads((run.path / "result.json").read_text())
    assert isinstance(run.model, nn.Module)
    forecast = run.predict(frame)
    assert list(forecast.columns) == ["month", "store", "units"]
    assert set(forecast["month"]) == set(pd.date_range("2022-01-01", periods=12, freq="MS"))
    again = tdtrain.Run("runs/a")
    pd.testing.assert_frame_equal(again.predict(frame), forecast)
    assert again.evaluate(frame)["test"] == run.evaluate()["test"] == run.result["test"]
    with pytest.raises(tdtrain.UsageError, match="does not keep it"):
        again.evaluate()


def test_xarray_gives_xarray():
    values = np.random.default_rng(0).normal(size=(60, 2, 3))
    days = {"time": pd.date_range("2020-01-01", periods=60), "lat": [0.0, 1], "lon": [0.0, 1, 2]}
    data = xr.Dataset({"t": (("time", "lat", "lon"), values)}, days)
    assert tdtrain.train(Grid(data, context=4), **SHORT).predict(data)["t"].shape == (1, 2, 3)


def test_arrays_give_an_array_and_are_scored_again_on_their_own_split():
    x, y = np.random.default_rng(0).normal(size=(40, 8, 8)), np.arange(40) % 2
    run = tdtrain.train(Arrays(x=x, y=y), model="vit", **SHORT)
    assert run.path.parent == Path("outputs")
    assert set(run.predict(x)) <= {0, 1}
    assert tdtrain.Run(run.path).evaluate(Arrays(x=x, y=y))["test"] == run.result["test"]
    assert tdtrain.Run(run.path).evaluate(x=x + 1, y=y)["test"]["count"] == 40


def test_an_own_module_maps_x_to_y_as_it_is_and_reloads():
    torch.manual_seed(0)
    net = Pointwise()
    run = tdtrain.train(
        Datasets(samples(64), samples(8, 1), samples(8, 2)), model=net, trainer={"max_steps": 300}
    )
    x, y = samples(8, 2).tensors
    assert type(run.model) is Pointwise and run.model is not net
    assert run.result["test"]["mse"] == pytest.approx((net(x) - y).square().mean().item(), rel=1e-4)
    assert run.result["test"]["r2"] > 0.9
    with pytest.raises(tdtrain.UsageError, match="trust_code"):
        tdtrain.Run(run.path).model  # noqa: B018
    for reopened in (tdtrain.Run(run.path, trust_code=True), tdtrain.Run(run.path, model=Pointwise())):
        torch.testing.assert_close(reopened.predict(x), net(x))


def test_a_class_gets_the_sizes_that_it_takes_and_the_mask_if_it_asks():
    seen = {}

    class Masked(nn.Linear):
        def __init__(self, lattice, d_output):
            super().__init__(1, d_output)
            seen["shape"] = lattice.shape

        def forward(self, x, present):
            seen["present"] = present
            assert not x.isnan().any()
            return super().forward(x)

    tdtrain.train(small_task(occupancy=0.5, mask="fixed"), model=Masked, **SHORT)
    assert (seen["shape"], seen["present"][0].sum()) == ((3, 4), 6)


def test_a_wrong_output_shape_is_not_broadcast():
    with pytest.raises(tdtrain.UsageError, match="shape"):
        tdtrain.train(small_task(), model=nn.Linear(1, 3), **SHORT)


def test_flat_samples_suit_a_built_in_model_and_nan_reaches_an_own_one_as_it_is():
    x = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
    pairs = list(zip(x, x.sum(1), strict=True))
    assert tdtrain.train(Datasets(pairs[:6], pairs[6:9], pairs[9:]), model="axial", **SHORT).predict(
        x
    ).shape == (12,)

    class Filling(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    x[0, 0] = torch.nan
    assert tdtrain.train(Datasets(pairs[:6], pairs[6:9], pairs[9:]), model=Filling(5, 1), **SHORT).result[
        "best_step"
    ]


def test_lazy_complex_and_eval_mode_models_train():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.mix = nn.Parameter(torch.ones(4, 1, dtype=torch.cfloat)), nn.LazyLinear(1)

        def forward(self, x):
            modes.add(self.training)
            return self.mix(torch.fft.ifft(torch.fft.fft(x, dim=2) * self.gain, dim=2).real)

    modes = set()
    assert tdtrain.train(small_task(), model=Spectral().eval(), **SHORT).result["best_step"] == 6
    assert modes == {True, False}


@pytest.mark.parametrize("kind", ["cumsum", "arrays", "table"])
def test_python_and_the_command_line_give_the_same_weights(tmp_path, frame, kind):
    data = write_fields(tmp_path / "data.npz")
    frame.to_parquet("frame.parquet")
    task, keys = {
        "cumsum": (small_task(), SMALL_LATTICE),
        "arrays": (Arrays(**np.load(data)), [f"task.path={data}"]),
        "table": (
            Table(frame, time="month", axes=["store"], target="units", anchor="mean"),
            [
                "task.path=frame.parquet",
                "task.time=month",
                "task.axes=[store]",
                "task.target=units",
                "task.anchor=mean",
            ],
        ),
    }[kind]
    assert train(tmp_path / "shell", f"task={kind}", *keys, "model=axial", "mixer=lstm", "model.dropout=0.1")[
        "best_step"
    ]
    model = TINY_KEYS["model"] | {"name": "axial", "dropout": 0.1}
    tdtrain.train(task, **TINY_KEYS | {"model": model}, mixer="lstm", out="python")
    assert weight_bytes(tmp_path / "python") == weight_bytes(tmp_path / "shell")


def test_threads_and_second_calls_give_the_same_weights(tmp_path):
    keys = TINY_KEYS | {"model": TINY_KEYS["model"] | {"dropout": 0.2}}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda out: tdtrain.train(small_task(), **keys, out=out), "ab"))
    tdtrain.train(small_task(), **keys, out="c")
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b") == weight_bytes(tmp_path / "c")


@pytest.mark.slow
def test_a_script_with_no_main_guard_finds_its_process_as_it_left_it(tmp_path):
    script = """
import logging, os, signal, sys, torch, tdtrain
import torch.distributed.nn  # torch 2.9 adds a folder to sys.path here
from tdtrain.tasks import Cumsum

class Net(torch.nn.Linear):
    pass

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)]
    logs = [(log.level, list(log.handlers)) for log in (logging.root, logging.getLogger("tdtrain"))]
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    return handlers, logs, os.getcwd(), dict(os.environ), sys.path[:], torch.get_rng_state().tolist(), modes

signal.signal(signal.SIGTERM, print)
task, net = Cumsum(shape=(2, 2), n_val=4, n_test=4), Net(1, 1)
keys = {"trainer": {"max_steps": 2, "deterministic": True}}
before = state()
tdtrain.train(task, **keys, logger="wandb")
tdtrain.cost(task, ["axial"])
verdict = tdtrain.compare(task, [net, "axial/gru"], seeds=1, lrs=0.01, jobs=1, **keys).verdict
after = state()
assert before == after, [(old, new) for old, new in zip(before, after) if old != new]
print(sorted([verdict["best"], *verdict["tied"]]))
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=False)
    assert done.stdout == "['Net', 'axial/gru']\n"
    assert all("baseline" in line for line in done.stderr.splitlines()), done.stderr


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGTERM, tdtrain.Interrupted), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_raises_and_objects_resume_exactly(tmp_path, number, raised):
    def run(out, *callbacks, data=0):
        torch.manual_seed(0)
        task = Datasets(samples(20, data), samples(5, 1), samples(5, 2))
        return tdtrain.train(
            task, model=Pointwise(dropout=0.3), trainer={"max_steps": 9}, callbacks=callbacks, out=out
        )

    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with pytest.raises(raised, match="Saved at step 4"):
        run("broken", SignalAt(4, number=number))
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers
    with pytest.raises(tdtrain.UsageError, match=r"task\.train: the contents"):
        run("broken", data=5)
    with pytest.raises(tdtrain.UsageError, match="Give it again"):
        tdtrain.train(out="broken")
    assert weight_bytes(run("broken").path) == weight_bytes(run("whole").path)


def test_a_finished_run_is_extended_and_its_result_is_kept():
    first = tdtrain.train(small_task(), **TINY_KEYS, out="a")
    result, weights = first.result, weight_bytes(first.path)
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(out="a", trainer={"max_steps": 24}, callbacks=[SignalAt(15)])
    longer = tdtrain.train(out="a")
    earlier = tdtrain.Run("a/earlier/steps_12")
    assert (earlier.result, weight_bytes(earlier.path)) == (result, weights)
    assert earlier.evaluate()["test"] == result["test"]
    assert (longer.result["steps"], list(longer.history.index)) == (24, list(range(25)))
    assert longer.result["val"]["mse"] < result["val"]["mse"]
    planned = tdtrain.train(
        small_task(), **TINY_KEYS | {"trainer": {"max_steps": 24, "log_every_n_steps": 1}}
    )
    assert list(longer.history["lr"][13:]) == list(planned.history["lr"][13:])
    before = contents(longer.path)
    with pytest.raises(tdtrain.UsageError, match="not shortened"):
        tdtrain.train(out="a", trainer={"max_steps": 20})
    assert contents(longer.path) == before


def test_init_from_alone_brings_the_task_and_the_model(frame):
    frame.to_csv("sales.csv", index=False)
    task = Table("sales.csv", time="month", axes=["store"], target="units", horizon=3)
    first = tdtrain.train(task, model={"name": "axial", "d_model": 8}, mixer="gru", **SHORT)
    second = tdtrain.train(init_from=first.path, trainer={"max_steps": 0})
    assert second.config["task"] == first.config["task"]
    assert second.result["test"] == first.result["test"]


@pytest.mark.slow
def test_compare_takes_names_classes_and_keys():
    candidates = {"shallow": {"model": {"name": "axial", "n_layers": 2}, "mixer": "lstm"}, "mine": Pointwise}
    keys = {"model": {"d_model": 8}, "trainer": {"max_steps": 20}, "seeds": 2, "lrs": 0.02, "jobs": 1}
    comparison = tdtrain.compare(small_task(), candidates, **keys, out="study")
    assert comparison.verdict["best"] == "shallow"
    sizes = comparison.table.set_index("name")["parameters"]
    assert sizes["mine"] == pytest.approx(sizes["shallow"], rel=0.05) or "not matched" in str(comparison.rows)
    assert sizes["mine"] > 5 * sum(each.numel() for each in Pointwise().parameters())
    page = tdtrain.Comparison("study")._repr_html_()
    assert "<table>" in page and "<img" in page and "<style>" not in page


def test_cost_returns_a_table():
    table = tdtrain.cost(Cumsum(shape=(4, 4)), ["flatten", Pointwise()], batch_size=2)
    assert list(table["name"]) == ["flatten/attention", "Pointwise"]
    assert table["parameters"][1] == 25


def test_a_run_displays_its_table_and_figures(monkeypatch):
    monkeypatch.undo()
    run = tdtrain.Run(ROOT / "tests/fixtures/run_format1")
    assert "<td>chance</td>" in run._repr_html_()
    assert run._repr_html_().count("data:image/png") == 2


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"modle": "axial"}, "Did you mean 'model'"),
        ({"model": "axal"}, "Did you mean 'axial'"),
        ({"model": {"d_modle": 8}}, "Did you mean 'd_model'"),
        ({"optim.lr": 0.1}, "optim={'lr'"),
        ({"model": Pointwise(), "mixer": "lstm"}, "mixer has no effect"),
        ({"model": {"_target_": Pointwise, "width": 3}}, "no key model.width"),
        ({"optim": {"_target_": "torch.optim.SGD", "betas": [0.9, 0.9]}}, "no key optim.betas"),
        ({"callbacks": [3]}, "Callbacks"),
        ({"metrics": {"m": {"size": 1}}}, "needs a class"),
        ({"loss": "nowhere.Loss"}, "Cannot import"),
        ({"task": samples(4)}, "Datasets"),
    ],
)
def test_a_mistake_is_an_ordinary_exception(keys, named):
    with pytest.raises(ValueError, match=named):
        tdtrain.train(**{"task": small_task(), **SHORT} | keys, out="run")
    assert not Path("run/result.json").exists()


@pytest.mark.parametrize("package", ["", ".tasks", ".data", ".mixers", ".compose", ".testing"])
def test_each_public_name_has_a_docstring(package):
    module = import_module(f"tdtrain{package}")
    for name in set(module.__all__) - {"Forward", "Predict", "Split"}:  # a type alias has none
        assert vars(getattr(module, name)).get("__doc__") or inspect.getdoc(getattr(module, name)), name
        assert getattr(module, name).__doc__, name
    assert (Path(tdtrain.__file__).parent / "py.typed").exists()
