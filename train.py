"""`python train.py ARGS` is `tdtrain train ARGS`.

It is a `@hydra.main` application. Hydra composes `conf/train.yaml` with ARGS, and hands what you set to
`tdtrain.train`, which fits a `LatticeModule` to a `LatticeDataModule` under a Lightning `Trainer`.
"""

from tdtrain.cli.main import run

if __name__ == "__main__":
    run("train")
