"""Running given batches of a simulator, as a search would."""

import numpy as np

import emulators as em
from emulators.runs.batches import Runner

SPACE = em.Space({"a": (0, 10), "n": {"lower": 0, "upper": 3, "scale": "switch"}})


def rows(*values):
    return np.array([[a, 1] for a in values], dtype=float)


def batches(simulator, *each, space=SPACE, **options):
    with Runner(simulator, space, **options) as runner:
        return [run for x in each for run in runner.run(lambda x=x: x)]
