import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tdtrain import Lattice, ScanPlan
from tdtrain.errors import UsageError

PANEL = Lattice((2, 3), ("station", "pollutant"), np.array([[1, 0, 1], [0, 0, 1]], dtype=bool), time=True)


def test_a_lattice_describes_itself():
    assert (PANEL.rank, PANEL.n_cells, PANEL.n_valid, PANEL.is_dense) == (2, 6, 3, False)
    assert PANEL.axis_names == ("time", "station", "pollutant")
    assert [PANEL.axis_index(axis) for axis in ("time", "pollutant", 1, -1)] == [0, 2, 1, 2]
    assert repr(PANEL) == "Lattice(time × station=2 × pollutant=3, 3 of 6 cells present)"
    dense = Lattice([4, 1])
    assert (dense.names, dense.long_axes, dense.is_dense) == (("axis0", "axis1"), ("axis0",), True)
    assert dense.mask.tolist() == [[True]] * 4


def test_lattices_compare_by_value():
    assert {Lattice((2,)), Lattice([2], valid=[True, True])} == {Lattice((2,))}
    assert Lattice((2,), valid=[True, False]) != Lattice((2,), valid=[False, True])
    assert Lattice((2,)) != Lattice((2,), time=True)


def test_a_lattice_keeps_its_own_copy_of_the_mask():
    valid = np.array([True, False])
    lattice = Lattice((2,), valid=valid)
    valid[1] = True
    assert lattice.mask.tolist() == [True, False]


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    arrays(bool, array_shapes(max_dims=5, max_side=3)).filter(np.any), st.lists(st.integers(1, 2), max_size=2)
)
def test_gather_is_row_major_and_scatter_undoes_it(valid, lead):
    lattice = Lattice(valid.shape, valid=valid)
    x = torch.randn(*lead, *valid.shape, 2)
    cells = lattice.gather(torch.where(lattice.mask[..., None], x, torch.nan))
    assert torch.equal(cells, x[..., lattice.mask, :])
    assert torch.equal(lattice.scatter(cells), x * lattice.mask[..., None])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Lattice(()), "shape"),
        (lambda: Lattice(8), "shape"),
        (lambda: Lattice((2, 0)), "shape"),
        (lambda: Lattice((2.5,)), "shape"),
        (lambda: Lattice((2, 2), ("a",)), "2 axis names"),
        (lambda: Lattice((2, 2), "xy"), "list of strings"),
        (lambda: Lattice((2, 2), (1, 0)), "list of strings"),
        (lambda: Lattice((2, 2), ("a", "a")), "differ"),
        (lambda: Lattice((2,), ("time",), time=True), "differ"),
        (lambda: Lattice((2,), valid=[True]), "mask has shape"),
        (lambda: Lattice((2,), valid=[1, 0]), "boolean"),
        (lambda: Lattice((2,), valid=[False, False]), "empty"),
        (lambda: PANEL.axis_index("staton"), "Did you mean 'station'"),
        (lambda: PANEL.axis_index(3), "no axis 3"),
        (lambda: PANEL.gather(torch.zeros(3, 2, 1)), "Expected"),
        (lambda: PANEL.scatter(torch.zeros(6, 1)), "Expected"),
        (lambda: ScanPlan([]), "at least one step"),
        (lambda: ScanPlan("row"), "list of steps"),
        (lambda: ScanPlan([("a", "sideways")]), "direction"),
        (lambda: ScanPlan.cyclic("row", 2), "list of axis names"),
        (lambda: ScanPlan.cyclic(["a"], 0), "n_layers"),
        (lambda: ScanPlan.cyclic(["a"], 2, {"b": "forward"}), "Unknown axis 'b'"),
        (lambda: ScanPlan(["row"]).resolve(PANEL), "Unknown axis 'row'"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()


def test_a_mask_may_be_a_reversed_numpy_view():
    assert Lattice((2,), valid=np.array([True, False])[::-1]).mask.tolist() == [False, True]


def test_plans_are_explicit_or_cyclic():
    assert list(ScanPlan(["a", ("b", "backward")])) == [("a", "both"), ("b", "backward")]
    assert [step.axis for step in ScanPlan.cyclic(["a", "b"], n_layers=5)] == list("ababa")


def test_each_axis_alternates_on_its_own_visits():
    ways = [step.direction for step in ScanPlan.cyclic(["a", "b"], 4, "alternate")]
    assert ways == ["forward", "forward", "backward", "backward"]
    ways = [step.direction for step in ScanPlan.cyclic(["a", "b"], 4, {"b": "alternate"})]
    assert ways == ["both", "forward", "both", "backward"]


def test_resolving_warns_of_an_unswept_axis_unless_its_length_is_1():
    with pytest.warns(UserWarning, match="'time', 'pollutant' is never swept"):
        ScanPlan(["station"]).resolve(PANEL)
    with warnings.catch_warnings(action="error"):
        assert len(ScanPlan(["axis0"]).resolve(Lattice((3, 1)))) == 1
