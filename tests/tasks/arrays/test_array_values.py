"""Missing codes, labels, absent cells and channels first."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain.errors import UsageError
from tdtrain.tasks import Arrays

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 5, 6)).astype(np.float32)
PRESENT = RNG.random(X.shape) < 0.7
LABELS = RNG.integers(0, 3, X.shape)


def everything(task):
    batches = [task.batch(split, torch.arange(task.size(split))) for split in ("train", "val", "test")]
    return batches[0].join(batches)


def saved(path, **arrays):
    np.savez(path, **arrays)
    return path


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    code=st.sampled_from([-9999, -999, -999.9, 9999, -32768, 1e20, 9.96921e36, -3.4028235e38]),
    types=st.sampled_from(["f8", "f4", "f4 f8", ">f4", "f2", "i2", "i8"]),
    name=st.sampled_from("xy"),
    place=st.integers(0, X.size - 1),
)
def test_one_missing_code_is_refused_and_then_read_as_nan(code, types, name, place):
    if (types[0] == "i" or types == "f2") and (abs(code) > 1e5 or code % 1):
        code = -9999
    values = (280 + 10 * X).round().astype(float)
    values.flat[place] = code
    for dtype in types.split():
        values = values.astype(dtype)
    arrays = {"x": X, "y": X, name: values}
    with pytest.raises(UsageError, match=r"task.missing=\[") as refusal:
        Arrays(**arrays)
    advised = float(str(refusal.value).split("[")[1].split("]")[0])
    expected = Arrays(
        **arrays | {name: np.where(np.arange(X.size).reshape(X.shape) == place, np.nan, values)}
    )
    read = Arrays(**arrays, missing=[advised])
    torch.testing.assert_close(everything(read), everything(expected), equal_nan=True, check_dtype=False)
    assert read.description.missing_inputs == (name == "x")
    assert not getattr(everything(Arrays(**arrays, missing=[])), name).isnan().any()


def test_a_code_is_judged_by_its_own_channel_and_ordinary_extremes_are_none():
    x = np.stack([X * 1e5, X], -1)
    x[3, 0, 0, 1] = -9999
    with pytest.raises(UsageError, match="holds -9999"):
        Arrays(x=x, y=X)
    counts = np.linspace(-999, 999, X.size).round().reshape(X.shape)
    assert not Arrays(x=counts, y=(X > 0).astype(np.uint16) * 65535).description.missing_inputs


def test_codes_in_later_input_are_read_as_in_training():
    coded = np.where(PRESENT, X, -9999)
    trained = Arrays(x=coded, y=X, missing=[-9999]).description
    assert np.array_equal(np.isnan(Arrays.predict_data(trained, {}, lambda x, _: x, coded)), ~PRESENT)
    with pytest.raises(UsageError, match="holds -9999"):
        Arrays.predict_data(Arrays(x=X, y=X).description, {}, lambda x, _: x, coded)
    assert everything(Arrays(x=np.ma.masked_equal(coded, -9999), y=X)).x.isnan().sum() == (~PRESENT).sum()


def test_an_infinite_test_target_is_refused_before_training(tmp_path):
    test = saved(tmp_path / "test.npz", x=X + 1, y=np.where(PRESENT, X, np.inf))
    with pytest.raises(UsageError, match="infinite"):
        Arrays(x=X, y=X, test_path=test)


@pytest.mark.parametrize(
    ("labels", "none"), [([0, 1, 2], -1), ([1.0, 2.0, 5.0], -100.0), (["a", "b", "c"], "")]
)
def test_a_placeholder_label_is_not_scored(labels, none, caplog):
    y = np.where(PRESENT, np.array(labels)[LABELS], none)
    task = Arrays(x=X, y=y, kind="classification")
    assert (task.classes, (everything(task).y >= 0).sum()) == (labels, PRESENT.sum())
    assert "task.missing=[]" in caplog.text
    assert Arrays(x=X, y=y, kind="classification", missing=[]).classes == [none, *labels]


def test_minus_one_and_one_are_classes_and_a_void_label_must_be_named():
    assert Arrays(x=X, y=np.sign(X[:, 0, 0]).astype(int)).classes == [-1, 1]
    assert Arrays(x=X, y=np.where(PRESENT, 255, 0), kind="classification").classes == [0, 255]
    for code in (255, -9999):
        arrays = {"x": X, "y": np.where(PRESENT, LABELS, code), "kind": "classification"}
        with pytest.raises(UsageError, match=rf"task.missing=\[{code}\]"):
            Arrays(**arrays)
        assert Arrays(**arrays, missing=[code]).classes == [0, 1, 2]


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize(
    ("y", "nothing"), [(X, np.nan), (LABELS.astype("u1"), -1), (X > 0, -1), (LABELS.astype(str), "")]
)
def test_absent_cells_are_predicted_as_nothing(tmp_path, fixed, y, nothing):
    present = PRESENT[0] if fixed else PRESENT
    trained = Arrays(x=X, y=y, present=present, kind="auto" if y is X else "classification").description
    source = saved(tmp_path / "new.npz", x=X, **{} if fixed else {"present": present})

    def zeros(x, _):
        return torch.zeros(*x.shape[:-1], trained.d_output)

    Arrays.predict_file(trained, {}, zeros, source, tmp_path / "y.npz")
    written, absent = np.load(tmp_path / "y.npz"), ~np.broadcast_to(present, X.shape)
    np.testing.assert_array_equal(written["y"][absent], nothing)
    assert set(written["y"][~absent].tolist()) <= {0, "0"}
    assert y is X or np.array_equal(np.isnan(written["probabilities"][..., 0]), absent)


@pytest.mark.parametrize(("x", "y"), [((3, 6, 7), ()), ((13, 16, 16), (6,)), ((2, 6, 7), (2, 6, 7))])
def test_channels_first_are_noted_and_read_with_their_key(x, y, caplog):
    x, y = RNG.normal(size=(10, *x)), RNG.normal(size=(10, *y))
    Arrays(x=x, y=y, channels_first=False)
    last = Arrays(x=np.moveaxis(x, 1, -1), y=np.moveaxis(y, 1, -1) if y.ndim > 2 else y, rank=2)
    assert "channels_first" not in caplog.text
    Arrays(x=x, y=y)
    assert "task.channels_first=true" in caplog.text
    task = Arrays(x=x, y=y, channels_first=True)
    torch.testing.assert_close(everything(task), everything(last))
    if y.ndim > 2:
        assert np.array_equal(Arrays.predict_data(task.description, {}, lambda x, _: x, x), x)


def test_what_is_not_used_is_counted(tmp_path, caplog):
    Arrays(saved(tmp_path / "data.npz", x=X, y=X, mask=PRESENT), split=[10, 4, 4])
    assert "not used: mask" in caplog.text and "leaves 12 samples unused" in caplog.text


def test_a_class_that_is_never_found_is_said_plainly(caplog):
    task = Arrays(x=X, y=X > 1.8)
    rare = int((task.batch("test", torch.arange(3)).y == 1).sum())
    task.findings(lambda batch: torch.cat([1.8 - batch.x, batch.x - 1.8], -1), 2)
    assert rare and not caplog.text
    table = task.findings(task.baselines()["chance"], 2).tables["classes"]
    assert f"True, with {rare} target(s) ({rare / 90:.1%}), is never predicted" in caplog.text
    assert (table["recall"].tolist(), table["predicted"].tolist()) == ([1, 0], [90, 0])


def test_no_key_is_ignored(tmp_path):
    with pytest.raises(UsageError, match=r"task\.loss"):
        Arrays(x=X, y=X > 0, loss="rel_l2")
    with pytest.raises(UsageError, match=r"task\.time=True cannot change"):
        Arrays.for_evaluation(Arrays(x=X, y=X).description, x=X, y=X, time=True)


def test_a_folder_means_its_arrays_and_a_cut_file_is_named(tmp_path):
    np.save(tmp_path / "x.npy", X)
    data = saved(tmp_path / "data.npz", x=X, y=X)
    assert Arrays.data_files(tmp_path) == [tmp_path / "x.npy"]
    np.save(tmp_path / "y.npy", X)
    for file, path in ((data, data), (tmp_path / "y.npy", tmp_path)):
        file.write_bytes(file.read_bytes()[:-100])
        with pytest.raises(UsageError, match="not a whole"):
            Arrays(path)
