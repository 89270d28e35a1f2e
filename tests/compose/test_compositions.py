"""Every composition and mixer against a naive loop, and the guarantees that they share."""

import itertools
from collections import Counter

import hypothesis
import pytest
import references
import torch
from hypothesis import strategies as st
from scenes import SETTINGS, SHAPES, WIDTH, assert_exact, gradients, scene, small_mixer, stack_and_reference
from torch import nn

from tdtrain import AxialKernel, AxialScan, Lattice, ScanPlan
from tdtrain.compose import COMPOSITIONS
from tdtrain.errors import UsageError
from tdtrain.lattice.binning import in_shared_rows
from tdtrain.mixers import MIXERS, Attention

PAIRS = list(itertools.product(COMPOSITIONS, MIXERS))
RANKS = [rank if rank == 2 else pytest.param(rank, marks=pytest.mark.slow) for rank in SHAPES]


class Smear(nn.Linear):
    """A plain mixer that any padding, gap or change of order would upset."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        h = super().forward(x)
        return h.cumsum(1).tanh() + h.mean(1, keepdim=True)


@torch.no_grad()
def assert_agrees(composition, mixer, given, **options):
    stack, reference = stack_and_reference(composition, mixer, given.lattice, **options)
    y = stack(given.x, given.present)
    assert_exact(y, reference(given.x, given.exists))
    assert (y[~given.exists] == 0).all()


def assert_absent_cells_are_unread(stack, given):
    """Also that every parameter gets a finite gradient."""
    results = []
    for x in (given.x.clone(), given.x.nan_to_num(1, 2, 3)):
        y = stack(x.requires_grad_(), given.present)
        results.append((y, *gradients(y, [x, *stack.parameters()])))
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))
    assert (results[0][1][~given.exists] == 0).all()


@torch.no_grad()
def assert_parts_are_unchanged_alone(stack, given, parts):
    y = stack(given.x, given.present)
    for part in parts:
        assert_exact(stack(given.x[part], None if given.present is None else given.present[part]), y[part])


SAMPLES = [slice(1), slice(1, None)]
PASTS = [(slice(None), slice(1)), (slice(None), slice(2))]


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(("composition", "mixer"), PAIRS)
def test_agrees_with_a_naive_loop(composition, mixer, rank):
    for time, mask in SETTINGS:
        if time or composition != "kernel" or mixer == "attention":  # the kernel's mixer is for time alone
            assert_agrees(composition, mixer, scene(SHAPES[rank], time, mask, steps=3 if rank == 1 else 2))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(("composition", "mixer"), PAIRS)
def test_no_absent_cell_batch_mate_or_future_step_matters(composition, mixer, rank):
    mask = ("fixed", "per_sample", "per_step")[(rank + list(MIXERS).index(mixer)) % 3]
    given = scene(SHAPES[rank], time=True, mask=mask)
    stack, _ = stack_and_reference(composition, mixer, given.lattice)
    assert_absent_cells_are_unread(stack, given)
    assert_parts_are_unchanged_alone(stack, given, SAMPLES + PASTS)


@pytest.mark.parametrize(("composition", "mixer"), PAIRS)
@pytest.mark.slow
def test_gradients_agree_with_a_naive_loop(composition, mixer):
    for given in (scene((2, 3), True, "per_step", steps=2), scene((2, 3), mask="fixed")):
        stack, reference = stack_and_reference(composition, mixer, given.lattice)
        x = given.x.nan_to_num(0, 0, 0).requires_grad_()
        leaves = [x, *(p for name, p in stack.named_parameters() if ".op." in name)]
        assert_exact(
            gradients(stack(x, given.present), leaves), gradients(reference(x, given.exists), leaves)
        )


def test_the_guarantees_can_fail():
    given = scene((3, 4), time=True, mask="per_step")
    two_way, _ = stack_and_reference("axial", "attention", given.lattice, causal=False)
    with pytest.raises(AssertionError):
        assert_parts_are_unchanged_alone(two_way, given, PASTS)
    with pytest.raises(AssertionError):
        assert_parts_are_unchanged_alone(lambda x, p: two_way(x, p) - two_way(x, p).mean(0), given, SAMPLES)
    two_way.register_forward_hook(lambda _, inputs, y: y + 0 * inputs[0])
    with pytest.raises(AssertionError):
        assert_absent_cells_are_unread(two_way, given)
    two_way.spare = nn.Parameter(torch.ones(1))
    with pytest.raises(RuntimeError, match="not have been used"):
        assert_absent_cells_are_unread(two_way, given)
    with pytest.raises(AssertionError):
        assert_agrees("axial", "attention", given, residual=False)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_a_plain_module_sees_exact_rows(composition, rank):
    for time, mask in SETTINGS:
        assert_agrees(composition, Smear, scene(SHAPES[rank], time, mask, steps=2))


@pytest.mark.parametrize(("composition", "mixer"), PAIRS)
@pytest.mark.slow
def test_two_way_time(composition, mixer):
    for mask in ("fixed", "per_step"):
        assert_agrees(composition, mixer, scene((3,), True, mask), causal=False)


@pytest.mark.parametrize("mixer", [*MIXERS, Smear])
def test_directions(mixer):
    plan = ScanPlan(
        [("axis0", "backward"), ("axis1", "forward"), ("axis1", "backward"), ("time", "backward")]
    )
    for mask in ("dense", "fixed", "per_step"):
        assert_agrees("axial", mixer, scene((2, 3), True, mask, steps=2), plan=plan, causal=False)


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("composition", ["flatten", "axial"])
def test_rows_of_very_different_lengths(composition, mixer):
    """Long and short rows are mixed in separate calls, which small lattices never reach."""
    given = scene((70,), batch=12)
    present = torch.rand(12, 70) < torch.tensor([1, 0.9, 0.5, 0.4, *[0.1] * 7, 0])[:, None]
    assert_agrees(composition, mixer, given._replace(present=present, exists=present))


@pytest.mark.parametrize("mask", ["fixed", "per_sample"])
def test_attention_is_causal_by_step_over_a_long_sequence(mask):
    assert_agrees("flatten", "attention", scene((15, 20), True, mask, steps=4, share=0.9))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("gate", ["softmax", "linear"])
@pytest.mark.parametrize("kernel", ["pooled", "per_line"])
def test_kernel_options(kernel, gate, rank):
    extras = itertools.cycle(itertools.product((False, True), repeat=2))
    for (time, mask), (qk_norm, identity) in zip(SETTINGS, extras, strict=False):
        given = scene(SHAPES[rank], time, mask, steps=2)
        options = {"kernel": kernel, "gate": gate, "qk_norm": qk_norm, "identity": identity}
        assert_agrees("kernel", "gru", given, plan=ScanPlan(["axis0"]), **options)
    assert_absent_cells_are_unread(stack_and_reference("kernel", "gru", given.lattice, **options)[0], given)


@pytest.mark.parametrize(("time", "mask"), SETTINGS)
@pytest.mark.parametrize("n_heads", [1, 4])
@pytest.mark.parametrize("kernel", ["pooled", "per_line"])
def test_kernels_with_one_head_or_lines_longer_than_a_head(kernel, n_heads, time, mask):
    given = scene((2, WIDTH + 3), time, mask, steps=2, share=0.9)
    assert_agrees("kernel", "gru", given, plan=ScanPlan(["axis0"]), kernel=kernel, n_heads=n_heads, chunk=3)


@pytest.mark.parametrize("mixer", ["gru", "mamba"])
def test_rows_of_very_different_lengths_are_mixed_in_several_blocks(mixer):
    lattice = Lattice((60, 20), valid=torch.arange(20) < torch.tensor([20, 19, 3, 2, 1]).repeat(12)[:, None])
    stack, reference = stack_and_reference("axial", mixer, lattice)
    assert max(len(rows.blocks) for rows in stack.layouts[0].groupings.values()) > 1
    x = torch.randn(2, *lattice.shape, WIDTH, dtype=torch.float64)
    assert_exact(stack(x), reference(x, lattice.mask.expand(2, -1, -1)))


@pytest.mark.parametrize("encoding", [None, "rotary", "relative"])
@pytest.mark.parametrize(("time", "mask"), [each for each in SETTINGS if each[1] != "dense"])
@pytest.mark.slow
def test_short_lines_that_share_a_row_do_not_see_each_other(time, mask, encoding):
    given = scene((14, 26), time, mask, steps=2)
    stack, reference = stack_and_reference("axial", "attention", given.lattice, encoding=encoding)
    along_last = stack.branches[-1].op
    packing = stack.packing(given.x, given.present)
    y = stack.run_packed(packing.pack(given.x), packing)
    assert packing.layout.rows(along_last.grouping.shifted(packing._offset)).marks.dtype == torch.long
    if encoding is None:
        assert_exact(packing.unpack(y), reference(given.x, given.exists))
    assert_absent_cells_are_unread(stack, given)

    spoiled = given.x.clone()
    spoiled[1] = torch.nan
    assert_exact(stack(spoiled, given.present)[0], packing.unpack(y)[0])
    for branch in stack.branches:
        branch.op.grouping = branch.op.grouping._replace(fill="padded")
    assert_exact(stack(given.x, given.present), packing.unpack(y))


@hypothesis.settings(derandomize=True, deadline=None, max_examples=100, database=None)
@hypothesis.given(st.lists(st.lists(st.integers(1, 32), min_size=1), min_size=1, max_size=3))
@pytest.mark.slow
def test_shared_rows_hold_each_line_once_and_one_frame_each(frames):
    def histogram(lengths):
        return sorted(Counter(lengths).items(), reverse=True)

    (block,), runs, _ = in_shared_rows(histogram(itertools.chain(*frames)), [*map(histogram, frames)])
    starts = [first + i * stride for n, first, stride in runs for i in range(n)]
    lines = [(frame, length) for frame, each in enumerate(frames) for length in sorted(each, reverse=True)]
    taken, owners = set(), {}
    for start, (frame, length) in zip(starts, lines, strict=True):
        row, slots = start // block.length, set(range(start, start + length))
        assert row == max(slots) // block.length < block.rows
        assert owners.setdefault(row, frame) == frame
        assert not taken & slots
        taken |= slots


@hypothesis.settings(derandomize=True, deadline=None, max_examples=40, database=None)
@hypothesis.given(
    pair=st.sampled_from(PAIRS),
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    setting=st.sampled_from(SETTINGS),
    sizes=st.fixed_dictionaries(
        {
            "batch": st.integers(1, 3),
            "steps": st.integers(1, 3),
            "share": st.floats(0, 1),
            "seed": st.integers(0, 99),
        }
    ),
    chunk=st.none() | st.integers(1, 4),
)
def test_any_small_lattice_agrees(pair, shape, setting, sizes, chunk):
    assert_agrees(*pair, scene(shape, *setting, **sizes), chunk=chunk)


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_time_alone_is_a_lattice(composition):
    for mask in ("dense", "per_sample"):
        assert_agrees(composition, "attention", scene((), True, mask, batch=4))


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_inputs_need_not_be_contiguous(composition):
    given = scene((3, 4), mask="per_sample")
    x, present = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (given.x, given.present))
    assert_agrees(composition, "gru", given._replace(x=x, present=present))


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_checkpointing_changes_no_gradient(composition):
    results = []
    for checkpoint in (False, True):
        given = scene((3, 2), True, "per_step")
        stack, _ = stack_and_reference(composition, "gru", given.lattice, dropout=0.3, checkpoint=checkpoint)
        results.append(gradients(stack(given.x, given.present), stack.parameters()))
    assert_exact(*results)


@pytest.mark.parametrize("encoding", ["rotary", "relative"])
def test_encodings_follow_the_mixers_own_heads(encoding):
    given = scene((4,), mask="per_sample")
    stack = AxialScan(
        lambda: Attention(WIDTH, 2), ScanPlan(["axis0"]), given.lattice, WIDTH, encoding=encoding
    )
    assert_absent_cells_are_unread(stack.double(), given)


def test_causal_time_cannot_be_swept_backward():
    with pytest.raises(UsageError, match="leak the future"):
        AxialScan(Smear, ScanPlan([("time", "backward")]), Lattice((), time=True), WIDTH)


def test_the_kernel_needs_a_mixer_only_for_time():
    plan = ScanPlan(["axis0"])
    assert AxialKernel(None, plan, Lattice((3,)), WIDTH)(torch.randn(1, 3, WIDTH)).shape == (1, 3, WIDTH)
    with pytest.raises(UsageError, match="needs a mixer"):
        AxialKernel(None, plan, Lattice((3,), time=True), WIDTH)


def test_a_stack_takes_a_mixer_for_each_axis():
    given, plan = scene((3,), True, "per_step"), ScanPlan(["time", "axis0"])
    mixers = {"time": small_mixer("mamba"), "axis0": small_mixer("attention")}
    stack = AxialScan(mixers, plan, given.lattice, WIDTH).double()
    expected = references.axial(mixers.values(), plan, given.lattice, given.x, given.exists)
    assert_exact(stack(given.x, given.present), expected)
    with pytest.raises(UsageError, match="a mixer for axis 'axis0'"):
        AxialScan({"time": Smear}, plan, given.lattice, WIDTH)
