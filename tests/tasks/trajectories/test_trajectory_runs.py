"""Training on trajectories, and using the run."""

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from commands import command, train, weight_bytes, weight_gap
from PIL import Image
from simulations import SHAPE, N, T, noise, write_pdebench, write_well

import tdtrain
from tdtrain.tasks import Trajectories

SMALL = {"model": {"d_model": 8, "n_layers": 2, "overlap": 1}, "trainer": {"name": "cpu", "max_steps": 2}}


@pytest.fixture
def quick(no_figures, monkeypatch):
    monkeypatch.setattr("tdtrain.tasks.trajectories.rollouts.animation", lambda *_: b"")


@pytest.mark.slow
def test_the_example_is_learned_and_its_rollout_scored_as_predict_gives_it(tmp_path):
    task = Trajectories(rollout=3)
    keys = {"model": {"d_model": 16, "n_layers": 2}, "trainer": {"name": "cpu", "max_steps": 50}}
    run = tdtrain.train(task, out=tmp_path / "run", **keys)
    test, persistence = run.result["test"], run.result["baselines"]["persistence"]["test"]
    assert all(test[name] < 0.4 * persistence[name] for name in ("vrmse", "rollout_vrmse"))
    assert {"lead_time.png", "spectrum.png"} <= {file.name for file in (run.path / "figures").iterdir()}
    assert Image.open(run.path / "figures" / "rollout.gif").n_frames == 3

    numbers = pd.read_csv(run.path / "tables" / "rollouts.csv").trajectory.to_numpy()
    given = {name: values[numbers] for name, values in task.splits["test"][0].source.arrays.items()}
    np.savez(tmp_path / "test.npz", **given)
    truth = given["density"][:, 4:7]
    for scores, frames in (
        (test, run.predict(tmp_path / "test.npz", start=4)["density"]),
        (persistence, given["density"][:, 3:4]),
    ):
        errors = np.sqrt(((frames - truth) ** 2).mean((2, 3)) / (truth.var((2, 3), ddof=1) + 1e-7))
        assert scores["rollout_vrmse"] == pytest.approx(errors.mean(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [30.0, 1e30])
def test_a_rollout_that_blows_up_is_counted_and_stays_in_the_mean(factor, caplog):
    task = Trajectories(noise(30, T, 5), context=1, rollout=4)

    def unstable_for_one(batch):
        return batch.x * torch.tensor([factor, 1, 1]).view(3, 1, 1)

    findings = task.findings(unstable_for_one, 3)
    assert findings.test_metrics["blown_up"] == 1 and findings.test_metrics["rollout_vrmse"] > 1e4
    assert findings.tables["rollouts"].blown_up.tolist() == [True, False, False]
    assert "1 of the 3 test rollouts blew up" in caplog.text
    for figure in findings.figures.values():
        figure.draw_without_rendering()


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("layout", ["well", "compressible", "incompressible", "groups"])
def test_a_rollout_is_written_in_the_layout_of_its_input(layout, tmp_path):
    path, out = tmp_path / "in.h5", tmp_path / "out.h5"
    write_well(path) if layout == "well" else write_pdebench(path, layout)
    run = tdtrain.train(Trajectories(path, context=2), out=tmp_path / "run", **SMALL)
    command("predict", f"run={run.path}", f"input={path}", f"output={out}", "task.rollout=9", "task.start=2")
    given, written = (Trajectories(each, each, context=2, allow_copies=True) for each in (path, out))
    assert written.size("test") == N * (9 - 2)
    x = given.batch("test", torch.tensor([T - 2])).x
    with torch.no_grad():
        for _ in range(2):
            x = given.features.advanced(x, given.features.last_frame(x) + run.model(x))
    torch.testing.assert_close(written.batch("test", torch.tensor([9 - 2])).x, x)
    if layout == "well":
        with h5py.File(out) as file:
            np.testing.assert_allclose(file["dimensions/time"], np.arange(2, 11) / 2)
            assert file["t2_fields/stress"].shape == (N, 9, *SHAPE, 2, 2)
            assert file["scalars/energy"].shape == (N, 9)


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("model", ["fno", SMALL["model"]], ids=["fno", "axial"])
def test_arrays_are_continued_and_other_data_is_scored(model, tmp_path, refused, caplog):
    np.save(path := tmp_path / "a.npy", frames := noise(N, T, 9))
    run = tdtrain.train(Trajectories(path), out=tmp_path / "run", **SMALL | {"model": model})
    ahead = run.predict(frames, rollout=5)
    assert ahead.shape == (N, 5, 9)
    np.testing.assert_array_equal(run.predict(frames[:, -4:], rollout=5), ahead)
    np.testing.assert_array_equal(np.load(run.predict(path, tmp_path / "b.npy", rollout=5)), ahead)
    again = tdtrain.Run(run.path)
    assert again.evaluate()["test"] == run.result["test"]
    assert again.evaluate(noise(2, T, 18))["test"]["count"] == 2 * (T - 4)
    again.evaluate(frames)
    assert "were trained on" in caplog.text
    predict = ["predict", f"run={run.path}", f"input={path}"]
    assert "overwrite an input" in refused(*predict, f"output={path}", "overwrite=true")
    assert "must end in .npy" in refused(*predict, f"output={tmp_path / 'c.h5'}")
    assert "task.rollout" in refused(*predict, f"output={tmp_path / 'c.npy'}", f"task.rollout={10**13}")


@pytest.mark.usefixtures("quick")
@pytest.mark.slow
def test_resuming_workers_and_a_second_process_leave_the_weights_as_they_are(tmp_path, stop_at):
    path = write_well(tmp_path / "a.h5")
    keys = ["task=trajectories", f"task.path={path}", "task.unroll=2", "task.symmetries=[flip,shift]"]
    keys += ["task.rollout=1", "optim=adamw", "optim.lr=0.001"]
    whole = train(tmp_path / "whole", *keys)
    stop_at(7)
    with pytest.raises(AssertionError):
        train(tmp_path / "resumed", *keys, "num_workers=2")
    train(tmp_path / "resumed", *keys, "num_workers=2")
    assert weight_bytes(tmp_path / "resumed") == weight_bytes(tmp_path / "whole") and whole["best_step"]
    train(tmp_path / "two", *keys, "trainer.devices=2")
    assert weight_gap(tmp_path / "two", tmp_path / "whole") < 1e-4


@pytest.mark.usefixtures("quick")
def test_what_was_left_out_is_not_passed_off_as_a_prediction(tmp_path, caplog):
    np.savez(path := tmp_path / "a.npz", u=noise(N, T, 9), v=noise(N, T, 9, seed=1), t=np.arange(T) / 2)
    run = tdtrain.train(Trajectories(path, ignore=["v"]), out=tmp_path / "run", **SMALL)
    assert "apart in time" not in caplog.text
    np.savez(other := tmp_path / "b.npz", **dict(np.load(path), t=np.arange(T)))
    with pytest.raises(tdtrain.UsageError, match=r"lie 1 apart in time, but the model steps by 0\.5"):
        run.predict(other, tmp_path / "c.npz")
    written = np.load(run.predict(path, tmp_path / "c.npz", rollout=2))
    assert written["t"].tolist() == [T / 2, (T + 1) / 2] and written["u"].shape == written["v"].shape == (
        N,
        2,
        9,
    )
    assert np.isnan(written["v"]).all() and np.isfinite(written["u"]).all()
