"""A run that uses all that a checkpoint holds. As a script: `resumable.py FOLDER EPOCHS`."""

import signal
import sys

import numpy as np

import lamina as lm
from lamina import nn

X = np.random.default_rng(0).standard_normal((100, 6), np.float32)
Y = X[:, :3].argmax(1)


def trainer_in(folder, **options):
    model = nn.Linear(8) >> nn.BatchNorm() >> nn.Tanh() >> nn.Dropout(0.2) >> nn.Linear(3)
    rate = lm.schedules.WarmUp(lm.schedules.Plateau(0.05, 0.9, patience=0), 5)
    return lm.Trainer(
        model,
        loss=lm.losses.cross_entropy,
        metrics=[lm.metrics.confusion_matrix, lm.metrics.auc],
        checkpoint_dir=folder,
        **{"optimizer": lm.optim.Adam(rate), "checkpoint_every": 4} | options,
    )


def fit(trainer, *data, **options):
    defaults = {"epochs": 4, "batch_size": 10, "validation": (X[:20], Y[:20]), "patience": 1000}
    return trainer.fit(*data or (X, Y), resume=True, **defaults | options)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start without it
    lm.seed(0)
    fit(trainer_in(sys.argv[1]), epochs=int(sys.argv[2]))
