"""The FNO and the U-Net."""

import itertools

import numpy as np
import pytest
import torch
from emulation import cuda_autocast
from scenes import assert_exact, gradients, scene

from tdtrain import FNO, Lattice, UNet, UsageError
from tdtrain.models.fno import SpectralConv

RIVALS = [FNO, UNet]


@pytest.mark.parametrize(("shape", "modes"), [((9,), (4,)), ((8, 7), (4, 5)), ((5, 4, 6), (3, 4, 2))])
def test_the_spectral_convolution_multiplies_each_low_frequency_by_its_matrix(shape, modes):
    conv, x = SpectralConv(3, modes).double(), torch.randn(2, *shape, 3).double()
    axes, weight = range(1, 1 + len(shape)), torch.view_as_complex(conv.spectrum.detach()).numpy()
    spectrum = np.fft.rfftn(x.numpy(), axes=axes)
    kept = np.zeros_like(spectrum)
    for index in itertools.product(*map(range, weight.shape[:-2])):
        at = (slice(None), *(i - n // 2 for i, n in zip(index, modes[:-1], strict=False)), index[-1])
        kept[at] = spectrum[at] @ weight[index]
    assert_exact(conv(x), torch.from_numpy(np.fft.irfftn(kept, shape, axes=axes)))


@pytest.mark.parametrize("shape", [(12,), (12, 10), (8, 8, 8)])
def test_the_spectral_convolution_equals_neuraloperators(shape):
    peer = pytest.importorskip("neuralop.layers.spectral_convolution").SpectralConv
    modes = (6,) * len(shape)
    ours, theirs, x = SpectralConv(3, modes), peer(3, 3, modes, bias=False), torch.randn(2, *shape, 3)
    theirs.weight.tensor.data = torch.view_as_complex(ours.spectrum.detach()).movedim((-2, -1), (0, 1))
    torch.testing.assert_close(ours(x), theirs(x.movedim(-1, 1)).movedim(1, -1))


def test_an_fno_gives_the_same_function_on_a_finer_grid():
    torch.manual_seed(0)
    model = FNO(Lattice([48], ["x"], periodic=["x"]), 1, 1, d_model=8, modes=6)
    coarse, fine = (
        model(((torch.arange(n) + 0.5) * 2 * torch.pi / n).sin().view(1, n, 1)) for n in (48, 144)
    )
    assert (fine[:, 1::3] - coarse).abs().max() < 1e-3 * coarse.std()


def test_a_unet_wraps_round_periodic_axes_only():
    model, x = (
        UNet(Lattice((16, 16), ("x", "y"), periodic=["x"]), 1, 1, 4).double(),
        torch.randn(1, 16, 16, 1),
    )
    errors = [(model(x.double().roll(4, dim)) - model(x.double()).roll(4, dim)).abs().max() for dim in (1, 2)]
    assert errors[0] < 1e-10 < 1e-3 < errors[1]


@pytest.mark.parametrize("side", [3, 4, 5, 7, 8, 16])
def test_a_unets_convolutions_reach_across_a_small_lattice(side, monkeypatch):
    monkeypatch.setattr(torch.nn.GroupNorm, "forward", lambda _, h: h)  # a norm sees every cell
    x = torch.randn(1, side, side, 1, dtype=torch.float64, requires_grad=True)
    UNet(Lattice((side, side)), 1, 1, 4).double()(x)[0, -1, -1].backward()
    assert x.grad[0, 0, 0] != 0


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize(("shape", "mask"), [((19,), "fixed"), ((9, 3), "per_step"), ((9, 1, 8), "dense")])
@pytest.mark.parametrize("kind", RIVALS)
def test_a_rival_reads_no_absent_cell_and_no_other_sample(kind, shape, mask, pool):
    given = scene(shape, mask=mask, width=2)
    model = kind(given.lattice, 2, 3, 4, pool=pool).double()
    y, clean = (model(x, given.present) for x in (given.x, given.x.nan_to_num(7, 7, 7)))
    assert y.shape == ((2, 3) if pool else (2, *shape, 3))
    assert_exact((y, gradients(y, model.parameters())), (clean, gradients(clean, model.parameters())))
    assert pool or not y[~given.exists].any()
    assert_exact(model(given.x[:1], None if given.present is None else given.present[:1]), y[:1])


@pytest.mark.parametrize("kind", RIVALS)
def test_a_rival_keeps_the_rules_for_gpus(kind):
    torch.manual_seed(0)
    model = kind(Lattice((12, 9), ("x", "y"), periodic=["x"]), 2, 2, 8)
    x, present = torch.randn(2, 12, 9, 2), torch.rand(2, 12, 9) < 0.8
    with cuda_autocast():
        y = model(x, present)
    low, exact = (
        torch.cat([g.flatten() for g in gradients(each, model.parameters())])
        for each in (y, model(x, present))
    )
    assert (low - exact).norm() < 0.05 * exact.norm()
    model.to("meta")(x.to("meta"), present).sum().backward()  # reading a value would raise


@pytest.mark.parametrize(
    ("kind", "lattice", "options", "cause"),
    [
        (FNO, Lattice([4], time=True), {}, "causal time"),
        (UNet, Lattice([2] * 4), {}, "1 to 3 axes"),
        (FNO, Lattice([4]), {"modes": 0}, "modes"),
        (FNO, Lattice([512] * 3), {"modes": 512}, "Lower modes"),
        (UNet, Lattice([4]), {"growth": 9}, "growth"),
    ],
)
def test_what_a_rival_cannot_do_is_named(kind, lattice, options, cause):
    with pytest.raises(UsageError, match=cause):
        kind(lattice, 1, 1, **options)


@pytest.mark.parametrize("shape", [(6,), (7,), (4, 6), (5, 7), (4, 3, 2)])
def test_the_inverse_transform_is_given_a_real_signals_spectrum(shape, monkeypatch):
    """cuFFT's result for any other is undefined."""
    irfft, spectra = torch.fft.irfft, []
    monkeypatch.setattr(torch.fft, "irfft", lambda z, n: spectra.append(z) or irfft(z, n))
    SpectralConv(3, shape).double()(torch.randn(2, *shape, 3).double())
    assert_exact(torch.fft.rfft(irfft(spectra[0], shape[-1])), spectra[0])


@pytest.mark.parametrize("kind", RIVALS)
@torch.no_grad()
def test_a_rival_tells_an_absent_cell_from_a_zero_and_takes_weights_that_did_not(kind):
    torch.manual_seed(0)
    x, present = torch.randn(2, 6, 5, 2).double(), torch.rand(2, 6, 5) < 0.7
    told, blind = (kind(Lattice((6, 5)), 2, 1, 4, mask_channel=flag).double() for flag in (True, False))
    zeros = x * present.unsqueeze(-1)
    assert not torch.allclose(told(x, present)[present], told(zeros)[present])
    assert_exact(blind(x, present)[present], blind(zeros)[present])
    torch.nn.Sequential(told).load_state_dict(torch.nn.Sequential(blind).state_dict())
    assert_exact(told(x, present), blind(x, present))
