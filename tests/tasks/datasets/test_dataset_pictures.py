"""Pictures and missing labels among a Dataset's samples."""

import datasets
import imagecodecs
import numpy as np
import torch

from tdtrain.tasks import Datasets

COLOUR = np.random.default_rng(0).integers(0, 4000, (6, 5, 7, 3)).astype(np.uint16)


def test_a_hugging_face_picture_keeps_sixteen_bits_of_colour():
    columns = {
        "x": [{"bytes": imagecodecs.png_encode(image), "path": None} for image in COLOUR],
        "y": [0, 1] * 3,
    }
    table = datasets.Dataset.from_dict(columns).cast_column("x", datasets.Image())
    task = Datasets(*(table.select(rows) for rows in ([0, 1], [2, 3], [4, 5])))
    np.testing.assert_array_equal(task.batch("test", torch.arange(2)).x, COLOUR[4:])


def test_labels_stay_classes_when_a_code_marks_some_as_missing():
    samples = list(zip(COLOUR.astype(np.float32), [0, 1, 1, 255, 255, 0], strict=True))
    task = Datasets(samples[:4], samples[:2], samples[4:], missing=[255], allow_copies=True)
    assert task.n_classes == 2 and task.batch("test", torch.arange(2)).y.tolist() == [-1, 0]
