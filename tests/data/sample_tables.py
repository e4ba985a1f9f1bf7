"""A small table of ratings in three formats, and a small set of labelled examples."""

import numpy as np
import pandas as pd
from scipy import sparse

RNG = np.random.default_rng(0)

_PAIRS = np.argwhere(RNG.random((24, 15)) < 0.7) + 1
RATINGS = pd.DataFrame(_PAIRS, columns=["user", "item"]).assign(
    rating=RNG.integers(1, 6, len(_PAIRS))
)
DENSE_RATINGS = RATINGS.pivot(index="user", columns="item", values="rating")
SPARSE_RATINGS = sparse.coo_array((RATINGS.rating, (RATINGS.user - 1, RATINGS.item - 1)))
PARAMETERS = {"d": 3, "K": 4}
"""Parameters of `Ratings` that fit these tables."""

X = pd.DataFrame(RNG.normal(size=(60, 12)).round(4)).add_prefix("x")
Y = np.array(["ant", "bee", "cat"])[np.arange(60) % 3]

VALUES_ONLY = {"header": False, "index": False}
"""Options of `DataFrame.to_csv`."""
