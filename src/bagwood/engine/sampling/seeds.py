"""The random seeds of an ensemble's members."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Seeds(NamedTuple):
    """Each tree's seeds, with an independent stream for each use so that none affects another.

    `draws` seeds the row sample, and `orders` the category orders.
    """

    draws: NDArray[np.uint64]
    orders: NDArray[np.uint64]
    splits: NDArray[np.uint64]
    thresholds: NDArray[np.uint64]

    @classmethod
    def from_seed(cls, seed: int, n_trees: int) -> Seeds:
        """Return seeds for `n_trees` trees. A tree's seeds don't depend on `n_trees`."""
        random_words = np.random.PCG64(seed).random_raw((n_trees, len(cls._fields)))
        return cls(*np.ascontiguousarray(random_words.T))

    def select_trees(self, tree_slice: slice) -> Seeds:
        return Seeds(*(stream[tree_slice] for stream in self))
