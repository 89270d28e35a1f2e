"""Masks on the host and a model elsewhere: no waiting, few shapes, and the same results."""

import itertools
import pickle

import pytest
import torch
from emulation import OperatorLog
from scenes import HEADS, WIDTH, assert_exact, gradients, scene
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from tdtrain import Lattice, LatticeModel
from tdtrain.compose import COMPOSITIONS
from tdtrain.errors import UsageError
from tdtrain.lattice import MaskIndex
from tdtrain.mixers import MIXERS
from tdtrain.models.positions import POSITIONS

PAIRS = list(itertools.product(COMPOSITIONS, MIXERS))
MASKS = [(False, "dense"), (True, "fixed"), (False, "per_sample"), (True, "per_step")]
ENDS = [{}, {"patch": 2, "pool": "cls"}, {"patch": 2}, {"pool": "mean"}, {"trained_shape": (2, 2)}]


def build(lattice, composition="axial", mixer="attention", **options):
    torch.manual_seed(0)
    sizes = {"d_model": 12, "n_heads": HEADS, "n_layers": len(lattice.axis_names), "mlp_ratio": 0}
    if composition != "axial":
        sizes["n_layers"] = 1
    return LatticeModel(lattice, WIDTH, 3, composition, mixer, **sizes | options).double()


class NoListsToMeta(TorchFunctionMode):
    """Making a device's tensor from Python's numbers is a blocking copy that no dispatch mode sees."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        assert func.__name__ not in ("tensor", "new_tensor", "as_tensor") or not output.is_meta
        return output


def step_on_meta(model, x, present):
    """Reading a value back raises there."""
    x = x.to("meta")
    with OperatorLog() as log, NoListsToMeta():
        model(x, present).sum().backward()
    return log.calls


def assert_never_waits(model, given):
    calls = step_on_meta(model.to("meta"), given.x, given.present)
    copies = [call for call in calls if len(call.devices) > 1]
    assert [(call.name, call.non_blocking) for call in copies] == [("_to_copy", True)] * (
        given.present is not None
    )


@pytest.mark.slow
@pytest.mark.parametrize(("composition", "mixer"), PAIRS)
def test_a_step_never_waits_with_any_mixer(composition, mixer):
    ends = itertools.islice(itertools.cycle(ENDS), PAIRS.index((composition, mixer)), None)
    for (time, mask), options in zip(MASKS, ends, strict=False):
        given = scene((3, 4), time, mask, steps=2)
        assert_never_waits(build(given.lattice, composition, mixer, **options), given)


@pytest.mark.slow
@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_a_step_never_waits_with_any_positions(composition, positions):
    ends = itertools.islice(itertools.cycle(ENDS), POSITIONS.index(positions), None)
    for (time, mask), options in zip(MASKS, ends, strict=False):
        given = scene((3, 4), time, mask, steps=2)
        assert_never_waits(build(given.lattice, composition, positions=positions, **options), given)


def test_tables_follow_the_default_device_but_a_batchs_are_built_on_the_cpu():
    given = scene((3, 4), True, "per_step")
    with torch.device("meta"):
        model = build(given.lattice, patch=2, pool="cls")
        assert all(table.is_meta for table in model.buffers())
        assert_never_waits(model, given)


def test_a_step_never_waits_in_a_bare_stack_a_plain_mixer_or_a_recomputed_block():
    given = scene((3, 4), True, "per_step", width=12)
    assert_never_waits(build(given.lattice, "kernel", kernel="per_line").stack, given)
    given = scene((3, 4), True, "per_step")
    assert_never_waits(build(given.lattice, mixer=lambda: nn.Linear(12, 12), checkpoint=True, chunk=5), given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("composition", "mixer"), [*((name, "attention") for name in COMPOSITIONS), ("axial", "conv")]
)
def test_masks_that_differ_give_a_handful_of_shapes(composition, mixer):
    model = build(Lattice((8, 8)), composition, mixer)
    masks = torch.rand(200, 16, 8, 8) < 0.5

    def shapes(index):
        (layout,) = index.layouts
        return len(layout.index), *(block for rows in layout.groupings.values() for block in rows.blocks)

    assert len({shapes(model.mask_indexer()(present)) for present in masks[:40]}) > 20
    model.to("meta")
    assert len({shapes(model.mask_indexer()(present)) for present in masks}) <= 5
    if mixer == "conv":  # cuDNN plans for each shape, while attention's rows follow the mask
        x = torch.zeros(16, 8, 8, WIDTH).double()
        steps = (step_on_meta(model.zero_grad() or model, x, each) for each in masks[:8])
        assert len({tuple(call.shapes for call in calls if call.devices == {"meta"}) for calls in steps}) <= 3


@pytest.mark.parametrize(("composition", "mixer"), [*PAIRS, ("axial", lambda: nn.Linear(12, 12))])
@pytest.mark.slow
def test_buckets_change_no_output_or_gradient(composition, mixer):
    for time, options in zip(itertools.cycle([True, False]), ENDS):
        if composition == "window" and options.get("pool") == "cls":
            continue
        given = scene((3, 11), time, "per_step" if time else "per_sample", batch=5, steps=2, share=0.3)
        present = given.present.clone()
        present[1] = False
        model = build(given.lattice, composition, mixer, **options)
        index = model.mask_indexer(bucketed=True)(present)
        assert options or len(index.layouts[0].index) > (present & given.exists).sum()
        outputs = model(given.x, present), model(given.x, index)
        assert_exact(*((y, gradients(y, model.parameters())) for y in outputs))


def test_a_batch_with_no_present_cell_can_be_indexed():
    given = scene((3, 4))
    model, present = build(given.lattice), torch.zeros_like(given.exists)
    y = model(given.x, model.mask_indexer(bucketed=True)(present).to("cpu"))
    assert not y.any()
    assert not any(gradient.any() for gradient in gradients(y, model.parameters()))


def test_a_loaders_worker_builds_the_index():
    given = scene((3, 4), True, "per_step")
    model = build(given.lattice, patch=2, pool="cls")
    indexer = pickle.loads(pickle.dumps(build(given.lattice, patch=2, pool="cls").to("meta").mask_indexer()))
    (index,) = DataLoader([given.present], batch_size=None, collate_fn=indexer, num_workers=1)
    assert isinstance(index, MaskIndex)
    assert torch.equal(index.pin_memory().mask, given.present)
    assert_exact(model(given.x, index), model(given.x, given.present))

    calls = step_on_meta(model.to("meta"), given.x, index)
    assert [call.name for call in calls if "cpu" in call.devices and call.shapes] == ["_to_copy"]
    assert not any(
        "cpu" in call.devices and call.launches for call in step_on_meta(model, given.x, index.to("meta"))
    )


def test_an_index_serves_any_model_of_its_geometry_and_no_other():
    given = scene((3, 4), mask="per_sample")
    index = build(given.lattice, "flatten").mask_indexer()(given.present)
    axial = build(given.lattice, "axial", "lstm")
    assert_exact(axial(given.x, index), axial(given.x, given.present))
    with pytest.raises(UsageError, match="this model's mask_indexer"):
        build(given.lattice, patch=2)(given.x, index)
    with pytest.raises(UsageError, match="shape"):
        axial(given.x[:1], index)
    with pytest.raises(UsageError, match="boolean"):
        axial.mask_indexer()(given.present.float())


@pytest.mark.parametrize(("composition", "mixer"), PAIRS)
def test_no_table_is_stored_with_the_weights_for_ddp_to_broadcast(composition, mixer):
    model = build(scene((3, 4), True, "fixed").lattice, composition, mixer, patch=2, pool="cls")
    assert list(model.buffers())
    assert model.state_dict().keys() == dict(model.named_parameters()).keys()
