"""`python train.py ARGS` is `tdtrain train ARGS`, a `@hydra.main` application on `conf/train.yaml`.

To read what a run does, open `fit` in `tdtrain/training/fit.py`: task, model, module, DataModule, Trainer,
`trainer.fit`, `trainer.test`.
"""

from tdtrain.cli.main import run

if __name__ == "__main__":
    run("train")
