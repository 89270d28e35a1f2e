import inspect
import pickle
import re

import pytest
import torch
import yaml
from commands import ROOT

from tdtrain import tasks
from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError

SYNTHETIC = ["Cumsum", "Diffusion", "Gather", "Occupancy", "Recall", "Transpose"]


def preset(name):
    keys = yaml.safe_load((ROOT / "conf" / "task" / f"{name.lower()}.yaml").read_text())["task"]
    return {key: value for key, value in keys.items() if key != "name" and value != "???"}


@pytest.mark.parametrize("name", SYNTHETIC)
def test_a_synthetic_task_is_its_preset_and_survives_pickling(name):
    kind = getattr(tasks, name)
    plain, configured = (
        pickle.loads(pickle.dumps(kind())),
        kind(**{key: value for key, value in preset(name).items() if value != "auto"}),
    )
    assert (plain.description, plain.sizes) == (configured.description, configured.sizes)
    assert getattr(plain, "rollout", None) == getattr(configured, "rollout", None)
    batches = (task.train_batch(Draw(0, 0, 3)) for task in (plain, configured))
    torch.testing.assert_close(*batches, equal_nan=True)


@pytest.mark.parametrize("name", ["Arrays", "Datasets", "Images", "Segmentation", "Trajectories"])
def test_defaults_are_those_of_the_preset(name):
    parameters = inspect.signature(getattr(tasks, name).__init__).parameters.values()
    defaults, keys = (
        {key.name: key.default for key in parameters if key.default is not key.empty},
        preset(name),
    )
    assert defaults.keys() == keys.keys()
    for key, value in keys.items():
        fallback = re.fullmatch(r"\$\{auto:(.*)\}", str(value))
        allowed = [yaml.safe_load(fallback[1])] if fallback else [None, value] if value == "auto" else [value]
        assert (list(defaults[key]) if isinstance(defaults[key], tuple) else defaults[key]) in allowed, key


@pytest.mark.parametrize(
    ("name", "args", "options", "named"),
    [
        ("Cumsum", (), {"occupancy": 2}, "task.occupancy=2: should be less"),
        ("Cumsum", (), {"shap": [3]}, "Did you mean 'shape'"),
        ("Recall", (0,), {}, "task.n_pairs=0"),
        ("Arrays", ("data.npz",), {"kind": "klass"}, "task.kind='klass'"),
        ("Arrays", (), {}, "no data"),
        ("Images", ("photos",), {"channels": 0}, "task.channels=0"),
    ],
)
def test_wrong_arguments_name_their_key(name, args, options, named):
    with pytest.raises(UsageError, match=named):
        getattr(tasks, name)(*args, **options)
