"""Each C++ kernel, for each instruction set, against PyTorch's own modules in float64."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tdtrain.ops import LinearPair, Lines, attend_along, gated_conv, library, orthogonalize, recurrence
from tdtrain.ops.affine import Affine
from tdtrain.ops.blocks import fused_block
from tdtrain.ops.resampling import resampled

OWN = library.instruction_set()
pytestmark = pytest.mark.skipif(OWN is None, reason="the kernels do not suit this machine")
few = settings(max_examples=15)
widths, threads = st.integers(1, 70), st.sampled_from([1, 3])


@pytest.fixture(autouse=True, scope="module", params=sorted({"AVX2", OWN or "AVX2"}))
def _instructions(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "instruction_set", lambda: request.param)
        library.library.cache_clear()
        assert library.library() is not None
        yield
    library.library.cache_clear()


def assert_same(kernel, reference, tensors, modules=(), n_threads=1):
    """In outputs, and in the gradients of `tensors` and of the modules' parameters."""

    def results(function, tensors, modules):
        tensors = [tensor.clone().requires_grad_() for tensor in tensors]
        y = function(*tensors, *modules)
        leaves = [*tensors, *nn.ModuleList(modules).parameters()]
        return y, *torch.autograd.grad(y, leaves, torch.arange(y.numel()).sin().view_as(y).to(y))

    torch.set_num_threads(n_threads)
    try:
        actual = results(kernel, tensors, modules)
    finally:
        torch.set_num_threads(1)
    assert type(actual[0].grad_fn).__name__ == "_FunctionBackward"
    wide = [tensor.double() for tensor in tensors], [copy.deepcopy(module).double() for module in modules]
    for mine, expected in zip(actual, results(reference, *wide), strict=True):
        torch.testing.assert_close(
            mine.double(), expected, rtol=0, atol=3e-5 * max(expected.abs().max().item(), 1)
        )


def random_norm(width):
    norm = nn.LayerNorm(width, eps=1e-2)
    for weight in norm.parameters():
        nn.init.normal_(weight)
    return norm


@few
@given(st.integers(1, 130), widths, widths, st.sampled_from(["plain", "gelu", "norm"]), threads)
@example(3000, 33, 100, "norm", 3)
def test_a_linear_map_with_what_comes_before_and_after(n, n_in, n_out, before, n_threads):
    torch.manual_seed(0)

    def kernel(x, residual, linear, norm=None):
        scales = (None, None) if norm is None else (norm.weight, norm.bias)
        return Affine(1e-2, before == "gelu")(x, linear.weight, linear.bias, *scales, residual)

    def reference(x, residual, linear, norm=lambda x: x):
        return residual + linear(F.gelu(x) if before == "gelu" else norm(x))

    modules = [nn.Linear(n_in, n_out, bias=bool(n % 3)), *[random_norm(n_in)] * (before == "norm")]
    assert_same(kernel, reference, [3 * torch.randn(n, n_in) + 1, torch.randn(n, n_out)], modules, n_threads)


def test_the_gelu_is_right_far_into_its_tails():
    x = torch.cat([torch.linspace(-15, 15, 3001), torch.tensor([-1e30, 1e30])]).unsqueeze(1)
    y = Affine(0.0, True)(x, torch.ones(1, 1), None, None, None, None)
    torch.testing.assert_close(y, F.gelu(x.double()).float(), rtol=1e-6, atol=1e-6)


@few
@given(st.integers(1, 130), widths, st.integers(1, 140), st.booleans(), threads)
@example(3000, 24, 50, True, 3)
def test_an_mlp_block(n, width, hidden, adds, n_threads):
    torch.manual_seed(0)
    assert_same(
        lambda x, norm, *maps: fused_block(x, norm, LinearPair(*maps), adds),
        lambda x, norm, up, down: adds * x + down(F.gelu(up(norm(x)))),
        [torch.randn(n, width)],
        [random_norm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)],
        n_threads,
    )


def lines_and_mask(grid, occupancy, step):
    """The second says, for each pair of present cells, whether one sees the other."""
    present = torch.rand(grid) < occupancy
    present[0, 0, 0] = True
    before, place, after = present.nonzero().T
    seen = (before[:, None] == before) & (after[:, None] == after)
    if step:
        seen &= place[:, None] // step >= place // step
    places = None if occupancy == 1 else present.flatten().nonzero()[:, 0]
    return Lines(grid, grid[0], 1, places, step), seen


def masked_attention(qkv, heads, seen):
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(1, 2, 0, 3)
    return F.scaled_dot_product_attention(q, k, v, seen).transpose(0, 1).flatten(1)


scenes = given(
    st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 5, 16, 17, 64, 65, 140]), st.integers(1, 4)),
    st.sampled_from([1, 0.7, 0.2]),
    st.sampled_from([None, 1, 5, 70]),
    st.integers(1, 5),
    st.sampled_from([1, 3, 4, 8, 16, 20]),
    threads,
)


@few
@scenes
def test_attention_along_lines(grid, occupancy, step, heads, head_width, n_threads):
    torch.manual_seed(0)
    (lines, seen), width = lines_and_mask(grid, occupancy, step), heads * head_width
    assert_same(
        lambda *parts: attend_along(*parts, lines=lines, n_heads=heads),
        lambda *parts: masked_attention(torch.cat(parts, 1), heads, seen),
        (2 * torch.randn(lines.n_cells, 3 * width)).split(width * (1 + heads % 3), 1),
        n_threads=n_threads,
    )


@few
@scenes
def test_the_twin_of_attention_along_lines(grid, occupancy, step, heads, head_width, n_threads):
    torch.manual_seed(0)
    lines, seen = lines_and_mask(grid, occupancy, step)
    qkv = torch.randn(lines.n_cells, 3 * heads * head_width, dtype=torch.float64)
    mixed = attend_along.twin(qkv, lines=lines, n_heads=heads)
    torch.testing.assert_close(mixed, masked_attention(qkv, heads, seen))


@few
@scenes
def test_an_attention_block(grid, occupancy, step, heads, head_width, n_threads):
    torch.manual_seed(0)
    (lines, seen), width, adds = lines_and_mask(grid, occupancy, step), heads * head_width, heads != 2
    assert_same(
        lambda x, norm, *maps: fused_block(x, norm, LinearPair(*maps, lines, heads), adds),
        lambda x, norm, qkv, out: adds * x + out(masked_attention(qkv(norm(x)), heads, seen)),
        [torch.randn(lines.n_cells, width)],
        [random_norm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)],
        n_threads,
    )


def test_scores_too_large_to_exponentiate_still_give_a_softmax():
    torch.manual_seed(0)
    (lines, seen), qkv = lines_and_mask((1, 200, 1), 1, 1), torch.randn(200, 24)
    qkv[:, :16] *= 30
    expected = masked_attention(qkv.double(), 2, seen).float()
    torch.testing.assert_close(attend_along(qkv, lines=lines, n_heads=2), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("column", [0, 8, 16], ids=["query", "key", "value"])
def test_a_nan_spoils_its_own_sample_and_no_other(column):
    qkv = torch.randn(3, 2, 24)
    qkv[1, 0, column] = math.nan
    mixed = attend_along(qkv, lines=Lines((3, 2, 1), 3, 3), n_heads=2)
    assert mixed.isnan().flatten(1).any(1).tolist() == [False, True, False]


@few
@given(
    st.sampled_from([nn.LSTM, nn.GRU]), st.integers(1, 30), st.integers(1, 60), st.integers(1, 40), threads
)
@example(nn.LSTM, 40, 20, 36, 3)
def test_a_recurrence(kind, n_rows, length, hidden, n_threads):
    torch.manual_seed(0)
    assert_same(
        recurrence,
        lambda x, cell: cell(x)[0],
        [torch.randn(n_rows, length, 5) * (1 if hidden % 4 else 60)],  # the gates saturate
        [kind(5, hidden, batch_first=True)],
        n_threads,
    )


@few
@given(
    st.integers(1, 40),
    widths,
    st.integers(1, 4),
    st.integers(1, 4),
    st.integers(1, 2),
    st.booleans(),
    threads,
)
@example(300, 40, 4, 3, 1, False, 3)
def test_a_gated_convolution(length, width, levels, n_taps, stride, causal, n_threads):
    torch.manual_seed(0)
    mask = torch.rand(3, length) < (0.7 if width % 2 else 1)

    def reference(both, taps):
        value, gate = both.mT.chunk(2, 1)
        for level, weight in enumerate(taps):
            dilation, value = stride * 2**level, value * mask.unsqueeze(1)
            ahead = 0 if causal else (n_taps - 1) * dilation // 2
            padded = F.pad(value, ((n_taps - 1) * dilation - ahead, ahead))
            value = value + F.conv1d(padded, weight.unsqueeze(1), dilation=dilation, groups=width)
        return (value * F.silu(gate)).mT.contiguous()

    kernel = partial(
        gated_conv, mask=mask if width % 2 else None, stride=stride, causal=causal, periodic=False
    )
    tensors = [torch.randn(3, length, 2 * width), torch.randn(levels, width, n_taps)]
    assert_same(kernel, reference, tensors, n_threads=n_threads)


@few
@given(st.integers(1, 3), widths, widths)
def test_muons_iteration(count, rows, columns):
    matrices = torch.randn(count, rows, columns, generator=torch.Generator().manual_seed(0))
    expected = orthogonalize(matrices.double()).float()  # which the optimiser's tests check against an SVD
    torch.testing.assert_close(orthogonalize(matrices), expected, rtol=0, atol=2e-4)


@few
@given(st.lists(st.sampled_from([1, 2, 4, 8]), min_size=2, max_size=3), st.integers(1, 3))
def test_resampling_inside_outside_and_at_ties(shape, channels):
    """Quarters of a cell are exact in float32, so both break the same ties."""
    torch.manual_seed(0)
    x, y = torch.randn(*shape, channels), torch.randint(-1, 4, shape, dtype=torch.int8)
    places = (4 * (torch.rand(*[9] * len(shape), len(shape)) * (torch.tensor(shape) + 3) - 2)).round() / 4
    actual, expected = resampled(x, y, places), resampled.twin(x.double(), y, places.double())
    torch.testing.assert_close(actual[0], expected[0].float())
    assert torch.equal(actual[1], expected[1])


def test_resampling_reads_nothing_at_a_wild_place():
    places = torch.tensor([[[math.nan, 0], [math.inf, 1], [0, -1e30]]])
    x, y = resampled(torch.ones(3, 3, 1), torch.ones(3, 3, dtype=torch.int64), places)
    assert not x.any() and (y == -1).all()
