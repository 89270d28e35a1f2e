"""A card gives the CPU's numbers."""

import pytest
import torch
from commands import weight_gap
from scenes import WIDTH, gradients, scene
from small_tasks import TASKS, keys

import tdtrain
from tdtrain import LatticeModel, UNet
from tdtrain.compose import COMPOSITIONS
from tdtrain.mixers import MIXERS

pytestmark = pytest.mark.gpu


def seeded_model(lattice, composition, mixer, **options):
    torch.manual_seed(0)
    return LatticeModel(lattice, WIDTH, 2, composition, mixer, d_model=16, n_layers=3, **options)


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_outputs_and_gradients_are_equal_in_float64(composition, mixer):
    for mask in ("dense", "fixed", "per_step"):
        given, results = scene((3, 4), True, mask), []
        for device in ("cpu", "cuda"):
            model = seeded_model(given.lattice, composition, mixer).to(device, torch.float64)
            y = model(given.x.to(device), given.present)
            results.append([value.cpu() for value in (y, *gradients(y, model.parameters()))])
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)  # waves of time are made in float32


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_bf16_is_finite_and_close_with_the_mask_on_the_card(composition, mixer):
    given = scene((3, 4), True, "per_step")
    positions = "relative" if mixer == "attention" else "sincos"
    model = seeded_model(given.lattice, composition, mixer, positions=positions).cuda()
    inputs = given.x.float().cuda(), given.present.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        y = model(*inputs)
    assert (y - model(*inputs)).norm() < 0.05 * y.norm()
    assert all(gradient.isfinite().all() for gradient in gradients(y, model.parameters()))


def test_a_rival_takes_an_expanded_mask_from_the_cpu():
    model, x = UNet(tdtrain.Lattice((4, 4)), 1, 1).double(), torch.randn(2, 4, 4, 1, dtype=torch.float64)
    present = (torch.arange(16).view(4, 4) % 3 > 0).expand(2, 4, 4)
    expected = model(x, present)
    torch.testing.assert_close(model.cuda()(x.cuda(), present).cpu(), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_card_trains_as_the_cpu_does_and_the_run_loads_on_both():
    task, (x, present) = TASKS["cumsum"]()
    runs = [
        tdtrain.train(task, **keys(preset, trainer={"precision": "64-true"})) for preset in ("gpu", "cpu")
    ]
    assert weight_gap(*(run.path for run in runs)) < 1e-6
    on_card, on_cpu = (tdtrain.load(runs[0].path, device) for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_card(x.cuda(), present).cpu(), on_cpu(x, present))
