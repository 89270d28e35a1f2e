"""A split model against the same one whole. One job of four processes runs all the cases."""

import gc
import random
import weakref
from functools import partial

import pytest
import torch
from split_cases import blob, drawn_case, largest_difference, share_of_memory
from torch import distributed, nn

from tdtrain import Lattice, LatticeModel, UsageError
from tdtrain.parallel import Slab, check_splittable, split_model
from tdtrain.parallel.collectives import DryGroup
from tdtrain.processes import call_on_devices

SEEDS = range(80)


def in_four_processes(job):
    """`job` gets the groups of 2, 3 and 4 that this process is in."""

    def joined():
        distributed.init_process_group("gloo")
        groups = {count: distributed.new_group(range(count)) for count in (2, 3, 4)}
        result = job({count: group for count, group in groups.items() if distributed.get_rank() < count})
        distributed.barrier()
        return result

    return call_on_devices(joined, 4, 1)


def differences(seeds, groups):
    found = {}
    for seed in seeds:
        count, model, x, more, options = drawn_case(seed)
        if count in groups:
            found[seed] = largest_difference(model, x, groups[count], seed % 5 == 0, **more), options
    return found


@pytest.mark.slow
def test_outputs_and_gradients_equal_one_process():
    found = in_four_processes(partial(differences, SEEDS))
    assert len(found) == len(SEEDS)
    assert not {seed: case for seed, case in found.items() if not case[0] < 1e-11}


@pytest.mark.slow
def test_a_sweep_that_stays_in_its_slab_would_be_caught():
    def job(groups):
        from tdtrain.parallel.partition import Partition

        Partition.suits = lambda self, cut, grouping: True
        torch.manual_seed(0)
        model = LatticeModel(Lattice((4, 4)), 1, 1, d_model=8).double()
        return largest_difference(model, torch.randn(1, 4, 4, 1, dtype=torch.float64), groups[4])

    assert in_four_processes(job) > 1e-3


CUBE = (24, 24, 24)


@pytest.mark.parametrize(
    ("lattice", "options", "most"),
    [
        (Lattice(CUBE), {}, 1.15),
        (Lattice(CUBE), {"checkpoint": True}, 1.15),
        (Lattice(CUBE, valid=blob(CUBE)), {}, 1.25),
        (Lattice(CUBE, valid=blob(CUBE)), {"mixer": "lstm"}, 1.3),
        (Lattice((12, 12, 12)), {"composition": "flatten"}, 1.15),
        (Lattice((12, 12, 12)), {"composition": "kernel", "kernel": "pooled"}, 1.15),
        (Lattice((200,), time=True), {}, 1.15),
    ],
)
def test_the_fullest_process_holds_its_share(lattice, options, most):
    assert 0.95 < share_of_memory(lattice, 4, **options) <= most


def test_equal_slabs_would_not_do_for_an_off_centre_mask(monkeypatch):
    monkeypatch.setattr("tdtrain.parallel.cuts.NEARLY_AS_GOOD", 100)
    assert share_of_memory(Lattice(CUBE, valid=blob(CUBE)), 4) > 1.5


def test_slabs_drop_other_places_and_leave_the_generator_in_step():
    torch.manual_seed(0)
    model, x = LatticeModel(Lattice((8, 4)), 1, 1, d_model=8, dropout=0.5), torch.ones(1, 4, 4, 1)
    seeds, after = [], []
    model.embed.register_forward_hook(lambda *_: seeds.append(torch.initial_seed()))
    for rank in range(2):
        split_model(model, DryGroup(rank, 2))
        torch.manual_seed(1)
        model(x)
        after.append(float(torch.rand(())))
    assert seeds[0] != seeds[1]
    assert after[0] == after[1]


def test_a_split_model_keeps_the_names_of_its_weights():
    model, x = LatticeModel(Lattice((6, 4)), 1, 1, "flatten", d_model=8), torch.randn(2, 6, 4, 1)
    names = [*model.state_dict()]
    split_model(model, DryGroup(0, 2))
    assert [*model.state_dict()] == names
    assert model(x[:, :3]).shape == (2, 3, 4, 1)


class Normalised(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.norm = nn.BatchNorm1d(d_model)

    def forward(self, x):
        return self.norm(x.mT).mT


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((8, 8), {"composition": "flatten", "mixer": "lstm"}, "all the cells in one row"),
        ((8, 8), {"composition": "flatten", "n_heads": 2}, "n_heads must be at least 4"),
        ((8,), {"composition": "kernel"}, "only axis"),
        ((8, 8), {"mixer": Normalised}, "BatchNorm"),
        ((3, 3), {}, "longest axis"),
    ],
)
def test_what_cannot_be_split_is_refused_in_a_line(shape, options, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        check_splittable(LatticeModel(Lattice(shape), 1, 1, d_model=8, **options), 4)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("seed", range(20))
def test_slabs_tile_the_lattice(seed):
    draw = random.Random(seed)
    shape = [draw.randint(1, 9) for _ in range(draw.randint(1, 3))]
    slabs = [Slab(shape, index, count) for count in [draw.randint(1, max(shape))] for index in range(count)]
    x = torch.randn(2, *shape)
    assert torch.equal(torch.cat([slab.cut(x, 1) for slab in slabs], 1 + slabs[0].axis), x)
    assert max(slab.stop - slab.start for slab in slabs) - min(slab.stop - slab.start for slab in slabs) <= 1


@pytest.mark.parametrize("composition", ["axial", "flatten", "kernel"])
def test_the_tables_of_a_batch_end_with_its_step(composition):
    model = LatticeModel(Lattice((6, 4)), 1, 1, composition, d_model=8, checkpoint=True)
    split_model(model, DryGroup(0, 2))
    seen = []
    model.positions.register_forward_pre_hook(lambda _, given: seen.append(weakref.ref(given[1].partition)))
    gc.disable()
    try:
        model(torch.ones(2, 3, 4, 1), torch.rand(2, 6, 4) < 0.5).sum().backward()
        assert seen[0]() is None
    finally:
        gc.enable()
