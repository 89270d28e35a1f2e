"""Each mixer against a step-by-step reference, and at low precision."""

import pytest
import references
import torch
from scenes import WIDTH, gradients, scene, small_mixer

from tdtrain import AxialScan, Flatten, ScanPlan
from tdtrain.errors import UsageError
from tdtrain.mixers import LSTM, MIXERS, S4D, Attention, Conv, Mamba, Mixer, Rows


def largest_errors(name, length, causal, **spacing):
    torch.manual_seed(length)
    mixer = small_mixer(name).double()
    for parameter in mixer.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    x = torch.randn(1, length, WIDTH, dtype=torch.float64, requires_grad=True)
    y, expected = (
        mixer(x, Rows(causal, **spacing))[0],
        references.MIXERS[name](mixer, x[0], causal, **spacing),
    )
    leaves = [x, *mixer.parameters()]
    pairs = zip(gradients(y, leaves), gradients(expected, leaves), strict=True)
    return (y - expected).abs().max().item(), max((a - b).abs().max().item() for a, b in pairs)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("length", [1, 2, 11])
@pytest.mark.parametrize("name", MIXERS)
def test_matches_its_definition(name, length, causal):
    assert max(largest_errors(name, length, causal)) < 1e-9


@pytest.mark.parametrize(("length", "causal"), [(31, True), (33, False), (101, False), (1061, True)])
@pytest.mark.parametrize("name", ["s4d", "mamba"])
def test_state_spaces_match_their_recurrence_across_chunks(name, length, causal):
    output, gradient = largest_errors(name, length, causal)
    print(f"{name}, length {length}: outputs differ by {output:.1e}, gradients by {gradient:.1e}")
    assert max(output, gradient) < 1e-9


@pytest.mark.parametrize("name", ["s4d", "mamba"])
def test_state_spaces_scale_their_step_with_the_spacing(name):
    assert max(largest_errors(name, 9, False, spacing=0.5)) < 1e-9


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("name", ["s4d", "mamba"])
def test_state_spaces_stay_finite_and_close_in_bf16(name, causal):
    torch.manual_seed(0)
    mixer, x = MIXERS[name](16), torch.randn(1, 4096, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = mixer(x, Rows(causal))
    exact = mixer(x, Rows(causal))
    error = (y - exact).norm() / exact.norm()
    print(f"{name}: relative error in bf16 {error:.1e}")
    assert error < 0.03
    assert all(gradient.isfinite().all() for gradient in gradients(y, [x, *mixer.parameters()]))


@pytest.mark.parametrize("name", MIXERS)
def test_flow_is_one_way_when_causal_and_two_way_otherwise(name):
    torch.manual_seed(0)
    mixer, x = small_mixer(name).double(), torch.randn(1, 5, WIDTH, dtype=torch.float64, requires_grad=True)
    for causal, expected in [(True, [1, 1, 1, 0, 0]), (False, [1] * 5)]:
        (influence,) = gradients(mixer(x, Rows(causal))[0, 2], [x])
        assert (influence[0].norm(dim=1) > 1e-12).tolist() == expected


@pytest.mark.parametrize("name", MIXERS)
def test_only_state_spaces_name_state_space_parameters(name):
    mixer = small_mixer(name)
    special = set(mixer.state_space_parameters())
    assert special < set(mixer.parameters())
    assert bool(special) == (name in ("s4d", "mamba"))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Attention, {"n_heads": 3}),
        (Conv, {"levels": 0}),
        (S4D, {"d_state": 0}),
        (Mamba, {"d_head": 0}),
        (Mamba, {"expand": 0}),
        (LSTM, {"expand": -1}),
    ],
)
def test_a_bad_size_is_named(kind, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        kind(WIDTH, **options)


@pytest.mark.parametrize("name", ["lstm", "gru", "conv"])
@pytest.mark.parametrize("causal", [False, True])
def test_on_a_finer_grid_each_coarse_subgrid_is_mixed_as_in_training(name, causal):
    mixer, x = MIXERS[name](4).double(), torch.randn(2, 11, 4, dtype=torch.float64)
    fine = mixer(x, Rows(causal, spacing=1 / 3))
    for start in range(3):
        torch.testing.assert_close(fine[:, start::3], mixer(x[:, start::3], Rows(causal)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [5, 20])
def test_attention_gives_zeros_for_a_row_with_no_present_cell(length, causal):
    mixer, x = Attention(WIDTH), torch.randn(2, length, WIDTH)
    y = mixer(x, Rows(causal, mask=torch.tensor([[False], [True]]).expand(2, length)))
    assert not y[0].any()
    torch.testing.assert_close(y[1:], mixer(x[1:], Rows(causal)))
    assert all(gradient.isfinite().all() for gradient in gradients(y, mixer.parameters()))


@pytest.mark.parametrize("mask", ["dense", "fixed", "per_sample"])
@pytest.mark.parametrize("kind", [AxialScan, Flatten])
def test_your_own_mixer_is_told_where_its_tokens_lie(kind, mask):
    class LastCoordinate(Mixer):
        def forward(self, x, rows):
            return rows.coords[..., -1:].to(x).expand_as(x)

    given = scene((3, 4), mask=mask)
    stack = kind(
        LastCoordinate, ScanPlan(["axis0", "axis1"]), given.lattice, WIDTH, norm=False, residual=False
    )
    assert torch.equal(stack(given.x, given.present)[..., 0], (torch.arange(4) * given.exists).double())
