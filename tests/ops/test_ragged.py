"""Operations on lines that lie end to end, against each line alone."""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from emulation import OperatorLog, gpu_paths
from emulation.flash import flash_attention
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import assert_exact, gradients

from tdtrain.ops import (
    attend_ragged,
    depthwise_conv,
    ragged_attention,
    ragged_conv,
    scan_ragged,
)
from tdtrain.ops.buckets import buckets_of
from tdtrain.ops.flex import _block_mask, flex_on_lines
from tdtrain.ops.ragged import sample_lines
from tdtrain.ops.scan import sample_inputs
from tdtrain.ops.sight import Sight
from tdtrain.ops.trial import Disagreement, Setting, compare, leaf

LENGTHS = st.lists(st.integers(0, 6) | st.integers(0, 70), min_size=1, max_size=6).filter(any)
FEW = settings(max_examples=12, derandomize=True, deadline=None)
needs_varlen = pytest.mark.skipif(not ragged_attention.HAS_VARLEN, reason="needs torch 2.11")


def line_by_line(function, ragged, *parts):
    lines = [slice(*ends) for ends in pairwise(ragged.starts.tolist()) if ends[1] > ends[0]]
    y = torch.cat([function(line, *(part[line] for part in parts)) for line in lines])
    return torch.cat([y, y.new_zeros(len(ragged.line) - len(y), *y.shape[1:])])


def attention_by_lines(q, k, v, ragged, sight):
    def one_line(line, q, k, v):
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        for table, coords in zip(sight.tables, sight.coords, strict=True):
            offsets = coords[line] - coords[line, None]
            scores = scores + table[:, offsets.clamp(-4, 4) + 4]
        if sight.causal:
            steps = torch.arange(len(q)) if sight.steps is None else sight.steps[line]
            scores = scores.masked_fill(steps > steps[:, None], -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    return line_by_line(one_line, ragged, q, k, v)


def scan_by_steps(x, dt, a, b, c, skip, ragged):
    def one_line(line, *parts):
        state, outputs = 0, []
        for x, dt, b, c in zip(*parts, strict=True):
            state = (dt * a).exp()[..., None, None] * state + torch.einsum("gh,gn,ghp->ghnp", dt, b, x)
            outputs.append(torch.einsum("gn,ghnp->ghp", c, state) + skip[..., None] * x)
        return torch.stack(outputs)

    return line_by_line(one_line, ragged, x, dt, b, c)


def sights(ragged, dtype=torch.float64):
    bias = {"tables": (leaf(2, 9, dtype=dtype),), "coords": (ragged.place() * 2 % 7,)}
    by_step = Sight(True, ragged.place() // 3)
    return [Sight(), Sight(True), by_step, Sight(**bias), Sight(True, **bias), by_step._replace(**bias)]


def forms(ragged):
    """In buckets, in bands, and padded to the longest."""
    return ragged, ragged._replace(buckets=()), ragged._replace(buckets=(), most=1100)


def assert_same(actual, expected, leaves):
    assert_exact((actual, gradients(actual, leaves)), (expected, gradients(expected, leaves)))


@FEW
@given(LENGTHS, st.integers(0, 5), st.integers(0, 9))
def test_attention_equals_that_of_each_line_alone(lengths, kind, spare):
    ragged = sample_lines(*lengths, spare=spare)
    parts, sight = [leaf(len(ragged.line), 2, 3, dtype=torch.float64) for _ in range(3)], sights(ragged)[kind]
    for form in forms(ragged):
        expected = attention_by_lines(*parts, ragged, sight)
        assert_same(attend_ragged(*parts, form, sight), expected, [*parts, *sight.tables])


@FEW
@given(LENGTHS, st.integers(0, 9))
def test_the_scan_equals_a_loop_over_each_lines_steps(lengths, spare):
    ragged = sample_lines(*lengths, spare=spare)
    inputs = sample_inputs((len(ragged.line),), torch.float64, 2)
    assert_same(scan_ragged(*inputs, ragged), scan_by_steps(*inputs, ragged), inputs)


def test_a_state_crosses_chunks_of_chunks():
    ragged = sample_lines(40, 1200, 0, 1050)
    x, dt, *others = sample_inputs((len(ragged.line),), torch.float64, 1)
    with torch.no_grad():
        assert_exact(scan_ragged(x, dt / 50, *others, ragged), scan_by_steps(x, dt / 50, *others, ragged))


def test_the_convolution_and_the_reversal_stay_within_lines():
    ragged = sample_lines(1, 0, 7, 2, spare=0).repeated(2)
    x, weight, bias = (leaf(*shape, dtype=torch.float64) for shape in ((20, 3), (3, 4), (3,)))
    expected = line_by_line(lambda _, x: depthwise_conv(x[None], weight, bias, causal=True)[0], ragged, x)
    assert_same(ragged_conv(x, weight, bias, ragged), expected, [x, weight, bias])
    assert_exact(x[ragged.reversal()], line_by_line(lambda _, x: x.flip(0), ragged, x))


def test_a_nan_stays_in_its_line():
    ragged = sample_lines(3, 0, 2, 4)
    q, k, v = torch.randn(3, 14, 2, 3)
    k[3, 0, 0] = v[4, 1, 1] = torch.nan
    for form in forms(ragged):
        spoilt = attend_ragged(q, k, v, form, Sight()).isnan().flatten(1).any(1)
        assert spoilt.nonzero().flatten().tolist() == [3, 4]


@settings(max_examples=50, derandomize=True)
@given(st.dictionaries(st.integers(1, 300), st.integers(1, 1000), min_size=1))
def test_buckets_keep_every_line_and_pad_by_at_most_three_tenths(counts):
    histogram = sorted(counts.items(), reverse=True)
    buckets = buckets_of(histogram)
    assert [pair for bucket in buckets for pair in bucket] == histogram
    slots = sum(bucket[0][0] * lines for bucket in buckets for _, lines in bucket)
    assert slots <= 1.3 * sum(length * lines for length, lines in histogram)


@needs_varlen
@pytest.mark.parametrize("causal", [False, True])
def test_varlen_takes_the_slots_as_they_are_in_both_passes(causal):
    ragged = sample_lines(3, 0, 9)
    ragged = ragged._make(part.to("meta") if torch.is_tensor(part) else part for part in ragged)
    parts = [
        torch.empty(17, 2, 12, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3)
    ]
    with OperatorLog() as log:
        y = attend_ragged(*parts, ragged, Sight(causal))
        found = torch.autograd.grad(y, parts, y)
    assert {part.shape for part in (y, *found)} == {(17, 2, 12)}
    calls = [(call.name, call.shapes[1]) for call in log.calls if "varlen" in call.name]
    assert calls == [("_varlen_attn", (17, 2, 16)), ("_varlen_attn_backward", (17, 2, 16))]


@needs_varlen
def test_varlen_passes_its_check_only_if_it_leaves_out_what_the_kernel_never_writes(monkeypatch):
    setting = Setting(torch.device("cpu"), torch.bfloat16, width=12)
    with flash_attention(), gpu_paths():
        compare(ragged_attention._varlen, attend_ragged.twin, attend_ragged.samples, setting)
        monkeypatch.setattr("tdtrain.ops.Ragged.without_spare", lambda self, x: x)
        with pytest.raises(Disagreement):
            compare(ragged_attention._varlen, attend_ragged.twin, attend_ragged.samples, setting)


@FEW
@given(
    st.lists(st.integers(0, 400), min_size=1, max_size=5).filter(any), st.integers(2, 5), st.integers(0, 300)
)
def test_flex_lists_every_block_that_holds_a_score_once_for_each_pass(lengths, kind, spare):
    ragged = sample_lines(*lengths, spare=spare)
    mask, slots = _block_mask(ragged, sights(ragged)[kind]), ragged.slots().long()
    seen = mask.mask_mod(0, 0, slots[:, None], slots) & (ragged.line < len(lengths))
    needed = set(
        map(
            tuple,
            torch.nn.functional.max_pool2d(seen[None].float(), 128, ceil_mode=True)[0].nonzero().tolist(),
        )
    )

    def listed(counts, blocks):
        return [(i, j) for i, row in enumerate(blocks[0, 0].tolist()) for j in row[: counts[0, 0, i]]]

    forward = listed(mask.kv_num_blocks, mask.kv_indices)
    backward = [pair[::-1] for pair in listed(mask.q_num_blocks, mask.q_indices)]
    assert sorted(forward) == sorted(backward) == sorted(set(forward))
    assert needed <= set(forward)


@pytest.mark.slow
@torch.no_grad()
def test_flex_compiled_for_the_cpu_equals_each_line_alone():
    ragged = sample_lines(3, 0, 300, 1, 17, 0, 130, 0)
    parts, sight = torch.randn(3, len(ragged.line), 2, 8), sights(ragged, torch.float32)[-1]
    sight = sight._replace(tables=(sight.tables[0].detach(),))
    expected = attention_by_lines(*parts, ragged, sight)
    torch.testing.assert_close(flex_on_lines(*parts, ragged, sight), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("fla") and find_spec("triton")), reason="needs the mamba extra")
def test_the_scan_by_fla_equals_its_twin_in_tritons_interpreter():
    script = Path(__file__).with_name("interpreted_fla.py")
    subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
