"""Train a composition on cumsum with the defaults. Exits with status 1 if it does not learn the task."""

import argparse
import sys
import tempfile

import tdtrain

LEAST_R2, LEAST_SMALL_R2 = 0.99, 0.8
SMALL_TASK = {"shape": [2, 3], "n_val": 32, "n_test": 32}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("composition")
    parser.add_argument("--trainer", default="default", help="a preset, such as gpu")
    parser.add_argument("--small", action="store_true", help="a few cells and a few steps")
    parser.add_argument("--split", type=int, default=1, help="the processes that share each sample")
    arguments = parser.parse_args()
    task: dict[str, object] = {"name": "cumsum"}
    trainer, least = {"name": arguments.trainer}, LEAST_R2
    if arguments.split > 1:
        trainer |= {"devices": arguments.split, "lattice_parallel": arguments.split}
    if arguments.small:
        task, trainer, least = task | SMALL_TASK, trainer | {"max_steps": 100}, LEAST_SMALL_R2
    with tempfile.TemporaryDirectory() as out:
        run = tdtrain.train(task, model=arguments.composition, trainer=trainer, out=out)
        result, precision = run.result, run.config["trainer"]["precision"]
    print(f"{result['steps']} steps in {precision} took {result['seconds']:.1f} s.")
    print(f"Test R² is {result['test']['r2']:.4f}, and must be at least {least}.")
    return int(not result["test"]["r2"] >= least)


if __name__ == "__main__":
    sys.exit(main())
