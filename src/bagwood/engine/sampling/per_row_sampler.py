"""Sampling that any process can reproduce for any rows, given only their row ids.

A *row id* is a row's index in the full table.
"""

import copy
from typing import Self

import numpy as np
import scipy.special
from numpy.typing import NDArray

from bagwood.engine.sampling.sampler import MAX_SAMPLE_SIZE
from bagwood.engine.sampling.structured_samplers import CountBasedSampler
from bagwood.kernels.common.sampling import sample_counts_by_row_id


def compute_count_cdf(rate: float, replace: bool) -> NDArray[np.float64]:
    """Return the CDF of a row's sample count, at 0, 1, 2, ..., for a mean of `rate`.

    The count is Poisson with `replace`, and otherwise Bernoulli.
    """
    if not replace:
        return np.array([max(1.0 - rate, 0.0)])
    count_cdf = scipy.special.pdtr(np.arange(int(rate + 8 * rate**0.5) + 12), rate)
    return count_cdf[count_cdf < 1 - 1e-12]


def _draw_sample_counts(
    seeds: NDArray[np.uint64], row_ids: NDArray[np.intp], count_cdf: NDArray
) -> NDArray[np.int32]:
    """Return sample counts that follow `count_cdf`, shaped (len(seeds), len(row_ids))."""
    sample_counts = np.empty((len(seeds), len(row_ids)), np.int32)
    sample_counts_by_row_id(np.array(seeds), np.array(row_ids), np.array(count_cdf), sample_counts)
    return sample_counts


def compute_subsample_mask(
    seed: int, fraction: float, row_ids: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Return which of `row_ids` are in a uniform subsample of about `fraction` of all rows."""
    return (
        _draw_sample_counts(
            np.array([seed], np.uint64), row_ids, compute_count_cdf(fraction, False)
        )[0]
        > 0
    )


class PerRowSampler(CountBasedSampler):
    """Samples each row independently. With Poisson counts, that is a bootstrap of a large table.

    `odds` is the CDF of a row's sample count. The members may also depend on a subsample, which
    `sample_seed` and the fraction `sample_share` define. Its rows are in bag for every member.
    """

    def __init__(
        self, n_rows: int, odds: NDArray, sample_seed: int = 0, sample_share: float = 0.0
    ) -> None:
        super().__init__(n_rows, MAX_SAMPLE_SIZE, None)
        self.odds = odds
        self.sample_seed = sample_seed
        self.sample_share = sample_share
        self._n_all = n_rows
        self._chosen = np.empty(0, np.intp)

    def restrict_to_rows(self, row_ids: NDArray[np.intp]) -> Self:
        """Return a sampler with the same sample counts, for a table of only the rows `row_ids`."""
        sampler = copy.copy(self)
        sampler.n_rows = sampler.n_present = len(row_ids)
        sampler._chosen = row_ids
        return sampler

    @property
    def _row_ids(self) -> NDArray[np.intp]:
        return self._chosen if len(self._chosen) else np.arange(self.n_rows)

    def draw_sample_counts(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.int32]:
        row_ids = self._row_ids
        sample_counts = _draw_sample_counts(seeds, row_ids, self.odds)
        # Each member always samples one row, so that its sample is never empty.
        forced_row_ids = (seeds % np.uint64(self._n_all)).astype(np.intp)
        return np.maximum(sample_counts, row_ids == forced_row_ids[:, None])

    def compute_in_bag(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.bool_]:
        return super().compute_in_bag(seeds) | compute_subsample_mask(
            self.sample_seed, self.sample_share, self._row_ids
        )
