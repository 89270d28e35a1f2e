"""tdtrain's defaults beside the rival that a skilled user would take, on public data.

    OMP_NUM_THREADS=1 python scripts/suite/run_suite.py DATA OUT [--only NAME...] [--set KEY=VALUE...]

It needs the `suite` extra. Each score is kept in OUT, and is not repeated. With --validate, every test split
is removed first, and the data sets that are set aside are left out: that is how to try a change.
"""

import argparse
import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from data_sets import ALL, TUNING
from omegaconf import OmegaConf
from problem import Outcome
from suite_report import report

from tdtrain.files import write_json


def kept(file: Path, measure: Callable[[], Outcome]) -> Outcome:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, measure())
        print(f"== {file.parent.name}, {file.stem}: {json.loads(file.read_text())}", flush=True)
    return json.loads(file.read_text())


def score(name: str, options: argparse.Namespace) -> dict[str, Outcome]:
    whole = ALL[name](options.data)
    problem = whole.without_test() if options.validate else whole
    keys: Any = OmegaConf.to_container(OmegaConf.from_dotlist(options.set))
    folder = options.out / name
    ours = kept(folder / "tdtrain.json", partial(problem.outcome, keys))
    rivals = {} if options.no_rivals else problem.rivals
    return {"tdtrain": ours | {"metric": problem.metric, "least_error": problem.least_error}} | {
        rival: kept(folder / f"{rival}.json", partial(measure, problem, ours["training_seconds"]))
        for rival, measure in rivals.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=ALL, metavar="NAME")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for tdtrain's runs")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--no-rivals", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the rivals' notices
    allowed = TUNING if options.validate else ALL
    if refused := set(options.only or ()) - set(allowed):
        parser.error(f"{', '.join(sorted(refused))}: set aside, so not for --validate.")
    report({name: score(name, options) for name in options.only or allowed}, options.out)


if __name__ == "__main__":
    main()
