import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from tdtrain.cli.main import main
from tdtrain.comparison.folder import Plan
from tdtrain.comparison.matching import Sizes, match_sizes
from tdtrain.comparison.planning import Planner
from tdtrain.config.architecture import Architecture
from tdtrain.config.candidates import line_up
from tdtrain.costs import estimate as cost
from tdtrain.costs import memory
from tdtrain.costs.estimate import _extrapolate, check_memory, count_flops, estimate
from tdtrain.costs.probe import Measurement, Probe
from tdtrain.data import Description
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.tasks import Cumsum

CPU = torch.device("cpu")
MIXERS = ["attention", "lstm", "gru", "conv", "s4d", "mamba"]


def probe_of(shape, composition="axial", mixer="attention", valid=None, occupancy=1.0, **options):
    description = Description(Lattice(shape, valid=valid), 1, 1, occupancy=occupancy)
    options = {"d_model": 16, "n_layers": 2, "mlp_ratio": 2} | options
    return Probe(description, Architecture(composition, mixer, {}, {}, options), CPU)


def allocators_peak(probe, batch_size):
    """From the allocator's own record of a whole step."""
    predictor = probe.architecture.build(probe.description)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        predictor(torch.randn(batch_size, *probe.description.lattice.shape, 1)).square().mean().backward()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(sizes).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("shape", "composition", "mixer"),
    [
        ((32, 32), "flatten", "attention"),
        ((12, 12, 12), "axial", "attention"),
        ((12, 12, 12), "kernel", "attention"),
        ((40, 40), "axial", "mamba"),
    ],
)
def test_memory_extrapolated_from_small_probes_is_near_the_allocators(monkeypatch, shape, composition, mixer):
    monkeypatch.setattr(cost, "PROBE_BYTES", 3e6)
    probe = probe_of(shape, composition, mixer, n_layers=len(shape))
    found = estimate(probe, 4)
    assert found.extrapolated
    assert found.memory == pytest.approx(allocators_peak(probe, 4), rel=0.3)


@pytest.mark.parametrize(
    ("shape", "composition", "mixer", "mixing"),
    [
        ((6, 6), "flatten", "attention", 2 * 4 * 16**2 + 4 * 36 * 16),
        ((6, 6), "axial", "attention", 2 * 4 * 16**2 + 4 * 6 * 16),
        ((6, 6), "axial", "lstm", 2 * 2 * 4 * 8 * (16 + 8) + 2 * 16**2),
        ((6, 6), "axial", "gru", 2 * 2 * 3 * 8 * (16 + 8) + 2 * 16**2),
        ((200, 200), "flatten", "attention", 2 * 4 * 16**2 + 4 * 200**2 * 16),
    ],
)
def test_flops_are_the_textbooks(monkeypatch, shape, composition, mixer, mixing):
    monkeypatch.setattr(cost, "PROBE_BYTES", 3e6)
    per_token = 2 * (mixing + 2 * 2 * 16 * 32) + 2 * 2 * 16  # two layers with an MLP; embedding and head
    wanted = 3 * shape[0] * shape[1] * per_token
    assert count_flops(probe_of(shape, composition, mixer)) == pytest.approx(wanted, rel=0.03)


def test_tokens_are_patches_with_a_present_cell():
    valid = torch.zeros(5, 6, dtype=torch.bool)
    valid[0, 0] = valid[1, 1] = valid[4, 5] = True
    assert [probe_of((5, 6), valid=valid, patch=patch).tokens for patch in (1, 2, [5, 6])] == [3, 2, 1]
    assert [probe_of((5, 6), patch=patch).tokens for patch in (1, 2, 4, 9)] == [30, 9, 4, 1]
    assert probe_of((20, 20), occupancy=0.5, patch=2).tokens == round(100 * (1 - 0.5**4))


def refuse(probe, batch_size):
    check_memory(probe, batch_size)


@pytest.mark.parametrize("options", [{"shape": (256, 256, 256)}, {"shape": (8, 8), "d_model": 2**16}])
def test_a_hopeless_run_is_refused_without_being_tried(monkeypatch, options):
    monkeypatch.setattr(cost, "PROBE_BYTES", 3e6)
    with pytest.raises(UsageError, match=r"(?s)model\.patch.*batch_size.*checkpoint.*check_memory=false"):
        refuse(probe_of(**options), 4096)


def test_the_suggested_mends_help(monkeypatch):
    monkeypatch.setattr(cost, "free_memory", lambda device: 40e6)
    monkeypatch.setattr("tdtrain.ops.gate.library", lambda: None)  # the kernels keep too little to trim
    with pytest.raises(UsageError):
        refuse(probe_of((32, 32), n_layers=4), 16)
    refuse(probe_of((32, 32), n_layers=4), 2)
    refuse(probe_of((32, 32), n_layers=4, patch=4), 16)
    refuse(probe_of((32, 32), n_layers=4, checkpoint=True), 16)


def test_probing_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    refuse(probe_of((6, 6), occupancy=0.5, dropout=0.5), 4)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_part_that_needs_the_true_shape_is_let_through(tmp_path):
    source = "import torch\nclass Fixed(torch.nn.Module):\n    def forward(self, x):\n"
    (tmp_path / "fixed.py").write_text(source + "        return torch.eye(40) @ x\n")
    probe = probe_of((40, 40), mixer=f"{tmp_path}/fixed.py:Fixed")
    with pytest.raises(RuntimeError):
        probe.ladder()[0].read(1)
    refuse(probe, 4)


@pytest.mark.parametrize(
    ("membership", "top", "limit", "used", "cached", "endless"),
    [
        ("0::/job/step", "", "max", "current", "inactive_file", "max"),
        ("4:memory:/job/step", "memory", "limit_in_bytes", "usage_in_bytes", "total_inactive_file", 2**62),
    ],
)
def test_a_limit_on_a_parent_cgroup_counts(
    tmp_path, monkeypatch, membership, top, limit, used, cached, endless
):
    for folder, size in (("job", 1000), ("job/step", endless)):
        (tmp_path / top / folder).mkdir(parents=True)
        for name, text in ((limit, size), (used, 700), ("stat", f"anon 500\n{cached} 200")):
            (tmp_path / top / folder / f"memory.{name}").write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{membership}\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "HIERARCHY", tmp_path)
    assert memory.free_memory(CPU) == 500


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["flatten", "axial", "kernel"]),
    st.sampled_from(MIXERS),
    st.sampled_from([(16, 4), (32, 4), (32, 8), (48, 2), (128, 8)]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([(6,), (5, 7), (3, 4, 5)]),
)
def test_any_candidate_is_matched_within_five_percent(composition, mixer, widths, mlp_ratio, shape):
    given, n_heads = Sizes(widths[0], mlp_ratio), widths[1]

    def count(sizes, *model):
        probe = probe_of(shape, *model, n_heads=n_heads, n_layers=3, **sizes._asdict())
        return sum(p.numel() for p in probe.architecture.build(probe.description).parameters())

    target = count(given, "flatten")
    sizes = match_sizes(lambda sizes: count(sizes, composition, mixer), target, given, n_heads)
    assert count(sizes, composition, mixer) == pytest.approx(target, rel=0.05)


def test_without_an_mlp_the_width_alone_is_matched():
    probe = probe_of((6, 6), mixer="conv")

    def count(sizes):
        options = probe.architecture.options | sizes._asdict()
        return replace(probe, architecture=replace(probe.architecture, options=options)).parameters()

    assert match_sizes(count, count(Sizes(37, 0)), Sizes(32, 0), 4) == Sizes(37, 0)


def test_widths_that_a_part_refuses_are_stepped_over():
    def count(sizes):
        if sizes.d_model % 16:
            raise UsageError("d_model must be a multiple of 16.")
        return sizes.d_model**2 * (1 + sizes.mlp_ratio)

    assert match_sizes(count, count(Sizes(16, 2.5)), Sizes(64, 2), 4) == Sizes(16, 2.5)


def test_candidates_can_be_matched_in_flops():
    plan, task = Plan({}), Cumsum(shape=(12, 12))
    requests = line_up(
        ["flatten", "axial/conv"], {"task": task, "model": {"n_layers": 2}, "batch_size": 2}, ()
    )
    configs = {name: request.config() for name, request in requests.items()}
    assert Planner(task, "flops", CPU, "32-true", math.inf).admit(plan, configs) == {}
    flatten, conv = plan.sizings.values()
    assert conv.flops == pytest.approx(flatten.flops, rel=0.05)
    assert conv.parameters > 1.5 * flatten.parameters


def test_the_cost_command_reports_each_composition(tmp_path, capsys):
    keys = ["task.shape=[4,5]", "task.occupancy=0.4", "batch_size=2", "model.n_layers=2"]
    assert main(["cost", *keys, "model.gate=linear", f"output={tmp_path}/cost.json"]) == 0
    rows, shown = json.loads((tmp_path / "cost.json").read_text())["rows"], capsys.readouterr().out
    assert [row["name"] for row in rows] == ["flatten/attention", "axial/attention", "kernel/attention"]
    for row in rows:
        assert (row["tokens"], row["fits"], row["extrapolated"]) == (8, True, False)
        assert f"{row['parameters']:,}" in shown


def test_work_that_moves_to_another_operation_is_not_taken_for_growth():
    def reading(cells, **per_cell):
        return Measurement(cells, cells, {kind: n * cells for kind, n in per_cell.items()}, 1.0)

    readings = [reading(10, mm=6, bmm=4), reading(20, mm=6, bmm=4), reading(40, mm=9, attention=1)]
    assert sum(_extrapolate(readings, 4000).flops.values()) == 10 * 4000
