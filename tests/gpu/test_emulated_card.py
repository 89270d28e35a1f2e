"""The emulated card refuses what CUDA refuses, so that the runs on it can fail."""

import pytest
import torch
from torch.utils.data import DataLoader

pytestmark = pytest.mark.gpu  # on a real card, these hold the emulation to CUDA's own behaviour

REFUSED = {
    "two devices": lambda on_card: on_card + torch.ones(2),
    "numbers stacked from two devices": lambda on_card: torch.stack([on_card.sum(), torch.ones(())]),
    "adding into a number on the CPU": lambda on_card: torch.ones(()).add_(on_card.sum()),
    "indices on the card": lambda on_card: torch.ones(2)[on_card.long()],
    "NumPy": lambda on_card: on_card.numpy(),
    "a generator of the CPU's": lambda on_card: torch.rand(2, device="cuda", generator=torch.Generator()),
    "pinning an expanded batch": lambda _: [*DataLoader([torch.ones(1).expand(2)], None, pin_memory=True)],
}


@pytest.mark.parametrize("mistake", REFUSED)
def test_it_refuses(mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|numpy|generator|memory location"):
        REFUSED[mistake](torch.ones(2, device="cuda"))


def test_it_takes_indices_and_numbers_from_the_cpu_and_keeps_gradients_on_the_card():
    weight = torch.ones(3).cuda().requires_grad_()
    (weight[torch.tensor([0, 2])] * torch.tensor(2.0)).sum().backward()
    assert weight.grad.device == torch.device("cuda", 0)
    assert weight.grad.cpu().numpy().tolist() == [2, 0, 2]


def test_it_has_a_generator_of_its_own():
    draws = []
    for _ in range(2):
        torch.default_generator.manual_seed(0)
        draws.append(torch.rand(4, device="cuda"))
    assert not torch.equal(*draws)


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuFFT gives undefined numbers, and no error")
def test_it_refuses_a_spectrum_that_is_not_hermitian():
    spectrum = torch.fft.rfft2(torch.randn(4, 4, device="cuda"))
    torch.fft.irfft2(spectrum, (4, 4))
    with pytest.raises(RuntimeError, match="not Hermitian"):
        torch.fft.irfft2(spectrum * 1j, (4, 4))
