"""Training a segmentation, and using the run."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from commands import command, contents, result, train, weight_bytes, weight_gap
from PIL import Image
from scans import blobs, write_pictures, write_volumes

import tdtrain
from tdtrain.tasks import Segmentation

SMALL = {
    "model": {"d_model": 16, "n_layers": 3},
    "trainer": {"name": "cpu", "max_steps": 30},
    "batch_size": 2,
}


def dice(a, b):
    return 2 * ((a > 0) & (b > 0)).sum() / ((a > 0).sum() + (b > 0).sum())


def test_masks_of_volumes_have_their_inputs_names_shapes_and_affines(tmp_path, refused):
    data, out = write_volumes(tmp_path / "data", turned=True), tmp_path / "data" / "predicted"
    task = Segmentation(data, spacing=[1, 1, 1.5])
    run = tdtrain.train(task, out=tmp_path / "run", **SMALL)
    assert run.result["test"]["dice"] > 0.85 and (run.path / "figures" / "overlays.png").exists()
    for _ in range(2):  # it may replace what it wrote itself
        command("predict", f"run={run.path}", f"input={data / 'imagesTr'}", f"output={out}")
    scores = {}
    for file in (data / "labelsTr").iterdir():
        true, found = nibabel.load(file), nibabel.load(out / file.name)
        assert found.shape == true.shape and np.array_equal(found.affine, true.affine)
        assert found.get_data_dtype() == np.uint8
        scores[file.name] = dice(true.get_fdata(), found.get_fdata())
    (tested,) = pd.read_csv(run.path / "tables" / "samples.csv")["sample"]
    assert min(scores.values()) > 0.8 and scores[f"{tested}.nii.gz"] == pytest.approx(
        run.result["test"]["dice"]
    )
    assert tdtrain.Run(run.path).evaluate()["test"] == run.result["test"]
    assert run.receptive_field().axes

    (out / "9.nii.gz").write_text("mine")
    before, predict = contents(data), ["predict", f"run={run.path}", f"input={data / 'imagesTr'}"]
    assert "9.nii.gz exists" in refused(*predict, f"output={out}")
    for folder in ("imagesTr", "labelsTr"):
        assert "overwrite an input" in refused(*predict, f"output={data / folder}", "overwrite=true")
    assert contents(data) == before


@pytest.mark.usefixtures("no_figures")
def test_masks_of_pictures_have_the_labels_that_were_trained_on(tmp_path):
    data = write_pictures(tmp_path / "data", mask=lambda mask: Image.fromarray(mask * 255))
    run = tdtrain.train(Segmentation(data), out=tmp_path / "run", **SMALL | {"model": "unet"})
    image, mask = blobs((31, 9), 20)
    (new := tmp_path / "new").mkdir()
    for name in ("a.bmp", "b.jpg", "c.gif"):
        Image.fromarray(image).convert("RGB").save(new / name)
    written = sorted(run.predict(new, tmp_path / "out").iterdir())
    assert [file.name for file in written] == ["a.bmp", "b.png", "c.gif"]
    for found in (*(np.asarray(Image.open(file)) for file in written), *run.predict(np.stack([image] * 2))):
        assert set(np.unique(found)) == {0, 255} and dice(found, mask) > 0.8
    assert run.evaluate(images=[image], masks=[mask * 255])["test"]["dice"] == dice(run.predict(image), mask)


@pytest.mark.usefixtures("no_figures")
@pytest.mark.slow
def test_resuming_and_a_second_process_leave_weights_and_scores_as_they_are(tmp_path, stop_at):
    keys = ["task=segmentation", "task.window=[16,16]", "task.split=[8,3,3]", "optim=adamw", "optim.lr=0.002"]
    whole = train(tmp_path / "whole", *keys)
    stop_at(7)
    with pytest.raises(AssertionError):
        train(tmp_path / "resumed", *keys)
    train(tmp_path / "resumed", *keys)
    assert weight_bytes(tmp_path / "resumed") == weight_bytes(tmp_path / "whole") and whole["best_step"]
    train(tmp_path / "two", *keys, "trainer.devices=2")
    assert weight_gap(tmp_path / "two", tmp_path / "whole") < 1e-4
    assert result(tmp_path / "two")["test"] == pytest.approx(whole["test"], abs=2e-3)
