"""A stored comparison of format 1, written by `tdtrain compare`, can still be read and shown."""

import base64
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tdtrain import Diverged
from tdtrain.comparison.folder import ComparisonFolder, Trial
from tdtrain.comparison.report import Comparison, render_report
from tdtrain.comparison.schedule import Schedule

FIXTURE = Path(__file__).parent.parent / "fixtures" / "comparison_format1"
LABEL = "<b>$x$ & 雨"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_shows_labels_as_typed():
    stored = (FIXTURE / "comparison.json").read_text(encoding="utf-8")
    Path("comparison.json").write_text(stored.replace(json.loads(stored)["verdict"]["best"], LABEL))
    comparison = Comparison(".").result
    page = Page(render_report(comparison))
    assert not page.tags & {"b", "script", "link"}
    for text in (comparison["verdict"]["sentence"], comparison["verdict"]["command"], LABEL, "diverged"):
        assert text in page.text
    assert [link.partition(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 3
    for link in page.links:
        assert LABEL in ElementTree.fromstring(base64.b64decode(link.partition(",")[2])).itertext()


@pytest.fixture
def folder(tmp_path):
    shutil.copy(FIXTURE / "plan.json", tmp_path)
    return ComparisonFolder(tmp_path)


def test_a_plan_binds_the_candidates_that_left_work(folder):
    assert folder.read_plan() is None
    folder.record_end(Trial("axial/lstm", 0.01, 0), Diverged("NaN"))
    folder.record_end(Trial("flatten/attention", 0.01, 0), RuntimeError("<b>"))
    stored = json.loads(folder.plan_file.read_text())["entrants"]["axial/lstm"]
    sizes = {key: stored["settings"][key] for key in ("model.d_model", "model.mlp_ratio")}
    found = {name: vars(sizing) for name, sizing in folder.read_plan().sizings.items()}
    assert found == {"axial/lstm": stored | {"trimmed": {}, "settings": sizes}}


def finish(folder, run, val, test):
    result = {"format": 1, "metric": "m", "val": {"m": val}, "test": {"m": test}}
    folder.run_folder(run).path.mkdir(parents=True)
    folder.run_folder(run).result_file.write_text(json.dumps(result))


@pytest.mark.parametrize(("higher_is_better", "lr"), [(False, 0.1), (True, 0.2)])
def test_the_rate_is_chosen_on_validation_and_the_seeds_are_fresh(folder, higher_is_better, lr):
    def due():
        return Schedule(folder, ["a/b"], [0.1, 0.2, 0.3], 5, 2, higher_is_better).due()

    finish(folder, Trial("a/b", 0.1, 5), val=1, test=9)
    finish(folder, Trial("a/b", 0.2, 5), val=2, test=0)
    folder.record_end(Trial("a/b", 0.3, 5), OSError("killed"))
    assert due() == [Trial("a/b", 0.3, 5)]  # a failure is tried again
    folder.record_end(Trial("a/b", 0.3, 5), Diverged("NaN"))
    assert due() == [Trial("a/b", lr, 6), Trial("a/b", lr, 7)]
