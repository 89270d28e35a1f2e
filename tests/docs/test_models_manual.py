import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


def test_the_manuals_examples_run():
    offline = MANUAL.read_text(encoding="utf-8").split("## Pretrained weights")[0]
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", offline, re.DOTALL)), names)
    assert (names["y"].shape, names["logits"].shape) == ((2, 12, 6, 8, 1), (2, 10))


def test_the_example_for_gpus_runs():
    names = {}
    text = MANUAL.with_name("gpus.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], names)
    assert (names["y"].cpu()[..., 0] != 0).equal(names["present"])
