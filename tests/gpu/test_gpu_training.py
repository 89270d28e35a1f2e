import pytest
import torch
from commands import SMALL_LATTICE, TINY, finish, start, train, weight_bytes, weight_gap

import tdtrain
from tdtrain.cli.main import main

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
EXACT = ["task=occupancy", *SMALL_LATTICE, "trainer.precision=64-true"]


def test_a_gpu_trains_as_the_cpu_does_and_the_run_loads_on_both(tmp_path):
    train(tmp_path / "cpu", *EXACT)
    train(tmp_path / "gpu", *EXACT, "trainer.accelerator=gpu")
    assert weight_gap(tmp_path / "cpu", tmp_path / "gpu") < 1e-6
    x = torch.randn(2, 3, 4, 1)
    torch.testing.assert_close(
        tdtrain.load(tmp_path / "gpu", "cuda")(x.cuda()).cpu(), tdtrain.load(tmp_path / "gpu")(x)
    )


@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_a_resume_on_a_gpu_is_exact(tmp_path, stop_at, precision):
    arguments = [*SMALL_LATTICE, "trainer.accelerator=gpu", f"trainer.precision={precision}"]
    arguments += ["model.dropout=0.2", "trainer.deterministic=true"]
    train(tmp_path / "whole", *arguments)
    stop_at(4)
    assert main(["train", *TINY, *arguments, f"out={tmp_path / 'broken'}"]) == 143
    train(tmp_path / "broken", *arguments)
    assert weight_bytes(tmp_path / "broken") == weight_bytes(tmp_path / "whole")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_as_one_does(tmp_path):
    train(tmp_path / "one", *EXACT, "trainer.accelerator=gpu")
    finish(start(tmp_path / "two", *EXACT, "trainer.accelerator=gpu", "trainer.devices=2"))
    assert weight_gap(tmp_path / "one", tmp_path / "two") < 1e-6
