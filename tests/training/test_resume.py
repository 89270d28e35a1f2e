import errno
import shutil
from pathlib import Path

import pytest
from commands import SMALL_LATTICE, TINY, contents, rows, train, weight_bytes, write_fields

from tdtrain.cli.main import main
from tdtrain.data import datamodule

NOISY = [*SMALL_LATTICE, "model.dropout=0.2"]


def interrupt(out, *arguments):
    assert main(["train", *TINY, *arguments, f"out={out}"]) == 143


@pytest.mark.parametrize("extra", [[], ["trainer.accumulate_grad_batches=3", "optim.ema=0.9"]])
@pytest.mark.slow
def test_a_stop_before_at_or_after_a_validation_or_at_the_end_changes_nothing(tmp_path, stop_at, extra):
    expected = train(tmp_path / "whole", *NOISY, *extra)
    for step in (4, 5, 6, 12):
        stop_at(step)
        interrupt(tmp_path / "broken", *NOISY, *extra)
    assert train(tmp_path / "broken", *NOISY, *extra) | {"seconds": 0} == expected | {"seconds": 0}
    assert weight_bytes(tmp_path / "broken") == weight_bytes(tmp_path / "whole")
    assert [int(row["step"]) for row in rows(tmp_path / "broken")] == list(range(13))


def test_that_comparison_fails_if_batches_are_replayed(tmp_path, stop_at, monkeypatch):
    train(tmp_path / "whole", *NOISY)
    stop_at(4)
    interrupt(tmp_path / "broken", *NOISY)
    monkeypatch.setattr(datamodule._From, "__iter__", lambda self: iter(range(100)))
    train(tmp_path / "broken", *NOISY)
    assert weight_bytes(tmp_path / "broken") != weight_bytes(tmp_path / "whole")


def test_early_stopping_and_the_best_weights_survive(tmp_path, stop_at):
    arguments = [*NOISY, "optim.lr=3", "optim.warmup=1", "trainer.max_steps=200"]
    arguments += ["trainer.val_check_interval=2", "early_stopping.patience=3"]
    expected = train(tmp_path / "whole", *arguments)
    assert expected["steps"] == expected["best_step"] + 6 < 200
    for step in (expected["steps"] - 3, expected["steps"]):
        stop_at(step)
        interrupt(tmp_path / "broken", *arguments)
    assert train(tmp_path / "broken", *arguments)["steps"] == expected["steps"]
    assert weight_bytes(tmp_path / "broken") == weight_bytes(tmp_path / "whole")


def test_a_finished_run_is_reported_and_left_alone(tmp_path, capsys):
    train(tmp_path, *NOISY)
    before = contents(tmp_path)
    train(tmp_path, *NOISY, "num_workers=2", "checkpoint.every_n_steps=3")
    assert "has finished" in capsys.readouterr().out
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "change", ["optim.lr=0.5", "seed=1", "task.seed=1", "trainer.max_steps=13", "batch_size=5"]
)
@pytest.mark.slow
def test_a_change_that_alters_the_result_is_refused_by_name(tmp_path, stop_at, refused, change):
    stop_at(2)
    interrupt(tmp_path, *NOISY)
    before = contents(tmp_path)
    assert f"{change.split('=')[0]} was" in refused("train", *TINY, *NOISY, change, f"out={tmp_path}")
    assert contents(tmp_path) == before


def test_data_is_known_by_its_contents(tmp_path, stop_at, refused):
    data, out = write_fields(tmp_path / "data.npz"), tmp_path / "run"
    stop_at(2)
    interrupt(out, "task=arrays", f"task.path={data}")
    moved = shutil.copy(data, tmp_path / "moved.npz")
    write_fields(data, seed=1)
    assert "task.path: the contents" in refused(
        "train", *TINY, "task=arrays", f"task.path={data}", f"out={out}"
    )
    assert train(out, "task=arrays", f"task.path={moved}")["steps"] == 12


def test_a_full_disk_leaves_the_last_checkpoint_usable(tmp_path, monkeypatch, refused):
    arguments = [*NOISY, "checkpoint.every_n_steps=3"]
    train(tmp_path / "whole", *arguments)
    write, last = Path.write_bytes, tmp_path / "full/checkpoints/last.ckpt"

    def until_full(path, data):
        if last.exists():
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        assert "No space left" in refused("train", *TINY, *arguments, f"out={tmp_path / 'full'}", status=1)
    assert list(last.parent.iterdir()) == [last]
    train(tmp_path / "full", *arguments)
    assert weight_bytes(tmp_path / "full") == weight_bytes(tmp_path / "whole")


def test_somebody_elses_files_are_not_overwritten(tmp_path, refused):
    (tmp_path / "metrics.csv").write_text("mine")
    assert "would be lost" in refused("train", *TINY, f"out={tmp_path}")
    assert (tmp_path / "metrics.csv").read_text() == "mine"


def test_a_time_limit_ends_with_a_validation_and_a_result(tmp_path):
    endless = ["trainer.max_steps=10000000", "trainer.val_check_interval=1.0"]
    result = train(tmp_path, *NOISY, *endless, "trainer.max_time=1")
    assert [int(row["step"]) for row in rows(tmp_path) if row["val/mse"]] == sorted({0, result["steps"]})
