"""Train a model: `python train.py optimizer=adam precision=bf16`. `--help` lists every setting."""

from halfstep.training.cli import main

if __name__ == "__main__":
    main()
