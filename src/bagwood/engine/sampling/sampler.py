"""The base class of row samplers, and simple random sampling.

A member's *sample counts* say how often it sampled each row. *Active* rows are those whose weight
is not 0.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.kernels.common.sampling import (
    add_sample_counts,
    build_alias_table,
    sample_weighted_without_replacement,
    sample_with_replacement,
    sample_without_replacement,
)
from bagwood.kernels.criteria.growth_context import MAX_QUANTIZED_SUM
from bagwood.parallel.threads import make_slices

MAX_SAMPLE_SIZE = MAX_QUANTIZED_SUM
_SAMPLES_PER_CHUNK = 2**24  # Tens of milliseconds between checks of `cancel_flag`.


class RowSampler(abc.ABC):
    """Determines how often each member of an ensemble samples each row.

    A member's sample depends only on its seed, so it is regenerated on demand and never stored.
    Rows of weight 0 are ignored: the active rows are sampled as if the others didn't exist.

    Parameters
    ----------
    n_rows : int
    n_draws : int or None
        The maximum sample size of a member. With None, each member uses every row once.
    weights : ndarray of shape (n_rows,), or None
        Sampling probabilities are proportional to these.
    """

    def __init__(self, n_rows: int, n_draws: int | None, weights: NDArray | None) -> None:
        self.n_rows = n_rows
        self.n_draws = n_draws
        self._weights = weights
        self.n_present = n_rows if weights is None else len(self.active_rows)

    def __getstate__(self) -> dict[str, Any]:
        cached_names = ("_weighed", "relative_weights")
        return {name: value for name, value in vars(self).items() if name not in cached_names}

    @property
    def active_rows(self) -> NDArray[np.intp]:
        """The rows whose weight is not 0. If unweighted, they aren't cached, to save memory."""
        return np.arange(self.n_rows) if self._weights is None else self._weighed

    @functools.cached_property
    def _weighed(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._weights)  # type: ignore[arg-type]

    @functools.cached_property
    def relative_weights(self) -> NDArray | None:
        """The weights divided by their maximum, or None if all active rows have equal weight."""
        weights = self._weights
        if weights is None or np.ptp(weights[self.active_rows]) == 0:
            return None
        return weights / weights.max()

    def derive_member_seeds(self, seeds: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Return the seeds to sample with, given random `seeds` for all members of an ensemble."""
        return seeds

    @abc.abstractmethod
    def draw_sample_counts(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.int32]:
        """Return each member's sample counts, shaped (len(seeds), n_rows).

        The result is incomplete if `cancel_flag[0]` is set during the call.
        """

    @abc.abstractmethod
    def draw_rows(
        self, seeds: NDArray[np.uint64]
    ) -> Sequence[NDArray[np.int32]] | NDArray[np.int32]:
        """Return the sampled rows for each of `seeds`, with repeats and in no particular order.

        They are the rows that `draw_sample_counts` counts.
        """

    def compute_in_bag(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.bool_]:
        """Return the rows that are not out of bag for each member, shaped (len(seeds), n_rows)."""
        return self.draw_sample_counts(seeds, cancel_flag) > 0


class SimpleSampler(RowSampler):
    """Samples exactly `n_draws` rows from all active rows.

    Without `replace`, each draw is from the rows that remain.
    """

    def __init__(
        self, n_rows: int, n_draws: int | None, weights: NDArray | None, replace: bool = True
    ) -> None:
        super().__init__(n_rows, n_draws, weights)
        self.replace = replace
        if not replace and (n_draws or 0) > self.n_present:
            raise ValueError(
                f"Cannot draw {n_draws:,} of {self.n_present:,} rows without replacement."
            )
        self._keep = np.empty(0)
        self._aliases = np.empty(0, np.int32)
        if n_draws is not None and self.relative_weights is not None:
            active_weights = self.relative_weights[self.active_rows]
            self._keep = active_weights / active_weights.mean()
            self._aliases = np.empty(len(active_weights), np.int32)
            build_alias_table(self._keep, self._aliases, np.empty_like(self._aliases))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.n_rows, self.n_draws, self._weights, self.replace)

    def draw_sample_counts(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.int32]:
        sample_counts = np.full((len(seeds), self.n_present), self.n_draws is None, np.int32)
        if self.replace:
            for chunk in make_slices(self.n_draws or 0, _SAMPLES_PER_CHUNK):
                add_sample_counts(
                    seeds, chunk.start, chunk.stop, self._keep, self._aliases, sample_counts
                )
                if cancel_flag is not None and cancel_flag[0]:
                    break
        else:
            np.put_along_axis(sample_counts, self._draw_active_indices(seeds), 1, axis=1)
        if self.n_present == self.n_rows:
            return sample_counts
        all_row_counts = np.zeros((len(seeds), self.n_rows), np.int32)
        all_row_counts[:, self.active_rows] = sample_counts
        return all_row_counts

    def draw_rows(self, seeds: NDArray[np.uint64]) -> NDArray[np.int32]:
        rows = self._draw_active_indices(seeds)
        return rows if self.n_present == self.n_rows else self.active_rows[rows].astype(np.int32)

    def _draw_active_indices(self, seeds: NDArray[np.uint64]) -> NDArray[np.int32]:
        """Return each member's sample as indices into `active_rows`, with one row for each seed."""
        if self.n_draws is None or (self.n_draws == self.n_present and not self.replace):
            return np.tile(np.arange(self.n_present, dtype=np.int32), (len(seeds), 1))
        rows = np.empty((len(seeds), self.n_draws), np.int32)
        if self.replace:
            sample_with_replacement(seeds, self.n_present, self._keep, self._aliases, rows)
            return rows
        is_sampled = np.zeros(self.n_present, np.int8)
        if self.relative_weights is None:
            sample_without_replacement(seeds, is_sampled, rows)
            return rows
        sample_weighted_without_replacement(seeds, self._keep, self._aliases, is_sampled, rows)
        for member_index in np.flatnonzero(rows[:, -1] < 0):
            self._complete_weighted_sample(rows[member_index], seeds[member_index])
        return rows

    def _complete_weighted_sample(self, rows: NDArray[np.int32], seed: np.uint64) -> None:
        """Replace the -1s left in `rows` when the sampled rows have nearly all the weight.

        Each unsampled row gets an exponential key, with its weight as the rate, and the rows with
        the smallest keys are sampled (Efraimidis and Spirakis 2006).
        """
        assert self._weights is not None
        n_sampled = np.count_nonzero(rows >= 0)
        unsampled = np.delete(np.arange(self.n_present), rows[:n_sampled])
        log_keys = -np.random.default_rng(seed).gumbel(size=len(unsampled))
        log_keys -= np.log(self._weights[self.active_rows[unsampled]])
        n_remaining = len(rows) - n_sampled
        rows[n_sampled:] = np.sort(
            unsampled[np.argpartition(log_keys, n_remaining - 1)[:n_remaining]]
        )
