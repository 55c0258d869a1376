"""Row samplers that stratify by class, sample whole groups, or form disjoint partitions."""

import abc
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.sampling.sampler import MAX_SAMPLE_SIZE, RowSampler, SimpleSampler

_STREAM_MULTIPLIER = (
    0xD1342543DE82EF95  # Odd. Its multiples separate the random streams of one seed.
)


def _scale_sample_counts(
    sample_counts: NDArray, ratios: NDArray, seed_sequence: Sequence[int]
) -> NDArray[np.int32]:
    """Return `sample_counts * ratios`, rounded stochastically so that the result is unbiased."""
    return (
        sample_counts * ratios + np.random.default_rng(seed_sequence).random(len(ratios))
    ).astype(np.int32)


class CountBasedSampler(RowSampler, abc.ABC):
    """A sampler that derives its lists of rows from its sample counts."""

    def draw_rows(self, seeds: NDArray[np.uint64]) -> Sequence[NDArray[np.int32]]:
        row_ids = np.arange(self.n_rows, dtype=np.int32)
        return [row_ids.repeat(self.draw_sample_counts(seed)[0]) for seed in seeds[:, None]]


class StratifiedSampler(CountBasedSampler):
    """Samples a fixed number of rows from each class: `quotas[label]`."""

    def __init__(
        self, labels: NDArray, quotas: NDArray[np.intp], weights: NDArray | None, replace: bool
    ) -> None:
        super().__init__(len(labels), int(quotas.sum()), weights)
        sorted_rows = self.active_rows[np.argsort(labels[self.active_rows], kind="stable")].astype(
            np.int32
        )
        rows_by_class = np.split(
            sorted_rows, np.bincount(labels[sorted_rows], minlength=len(quotas)).cumsum()[:-1]
        )
        self._strata = [
            (
                class_rows,
                SimpleSampler(
                    len(class_rows),
                    quota,
                    None if weights is None else weights[class_rows],
                    replace,
                ),
            )
            for class_rows, quota in zip(rows_by_class, quotas.tolist(), strict=True)
            if quota
        ]

    def draw_sample_counts(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.int32]:
        sample_counts = np.zeros((len(seeds), self.n_rows), np.int32)
        for stratum_index, (rows, sampler) in enumerate(self._strata):
            sample_counts[:, rows] = sampler.draw_sample_counts(
                seeds ^ np.uint64(stratum_index * _STREAM_MULTIPLIER % 2**64), cancel_flag
            )
        return sample_counts


def apportion_quotas(sample_size: int, totals: NDArray) -> NDArray[np.intp]:
    """Divide `sample_size` into integer quotas proportional to `totals`, by largest remainder.

    Every positive total gets a quota of at least 1.
    """
    exact_quotas = totals / totals.sum() * sample_size
    quotas = np.maximum(exact_quotas.astype(np.intp), totals > 0)
    n_remaining = max(sample_size - quotas.sum(), 0)
    quotas[np.argsort(quotas - exact_quotas, kind="stable")[:n_remaining]] += 1
    return quotas


class DisjointSampler(CountBasedSampler):
    """Divides the rows into `n_parts` disjoint partitions, stratified by `labels` if given.

    A member's seed is its index. After every `n_parts` members, a new round starts, in which the
    rows are shuffled and partitioned again.
    """

    def __init__(
        self, n_rows: int, n_parts: int, labels: NDArray | None, weights: NDArray | None, seed: int
    ) -> None:
        super().__init__(n_rows, MAX_SAMPLE_SIZE, weights)
        if n_parts > self.n_present:
            raise ValueError(
                f"Cannot divide {self.n_present:,} rows or groups into {n_parts:,} disjoint parts. "
                "Reduce n_estimators."
            )
        self._n_parts = n_parts
        self._labels = labels
        self._seed = seed
        self.n_draws = min(2 * -(-self.n_present // n_parts), MAX_SAMPLE_SIZE)
        self._last_deal: tuple[int, NDArray] | None = None

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_last_deal": None}

    def derive_member_seeds(self, seeds: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return np.arange(len(seeds), dtype=np.uint64)

    def _get_permutation(self, round_index: int) -> NDArray:
        """Return the active rows in their order for `round_index`. The last round is cached."""
        cached = self._last_deal
        if cached is None or cached[0] != round_index:
            permutation = np.random.default_rng([self._seed, round_index]).permutation(
                self.active_rows
            )
            if self._labels is not None:
                permutation = permutation[np.argsort(self._labels[permutation], kind="stable")]
            self._last_deal = cached = round_index, permutation
        return cached[1]

    def draw_sample_counts(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.int32]:
        sample_counts = np.zeros((len(seeds), self.n_rows), np.int32)
        for member_counts, member_index in zip(sample_counts, seeds.tolist(), strict=True):
            round_index, partition_index = divmod(member_index, self._n_parts)
            rows = self._get_permutation(round_index)[partition_index :: self._n_parts]
            member_counts[rows] = 1
            if self.relative_weights is not None:
                weights = self.relative_weights[rows]
                member_counts[rows] = _scale_sample_counts(
                    member_counts[rows], weights / weights.mean(), [self._seed, member_index, 1]
                )
        return sample_counts


class GroupSampler(CountBasedSampler):
    """Samples whole groups, weighted by the mean weight of their rows.

    A row's sample count is its group's, scaled by the row's weight relative to that mean.
    """

    def __init__(
        self,
        groups: NDArray[np.int32],
        weights: NDArray | None,
        make_group_sampler: Callable[[NDArray | None], RowSampler],
    ) -> None:
        """`groups` has each row's group index, starting at 0.

        `make_group_sampler` takes the groups' weights, and returns a sampler of groups.
        """
        super().__init__(len(groups), MAX_SAMPLE_SIZE, weights)
        group_sizes = np.bincount(groups[self.active_rows], minlength=groups.max() + 1)
        self._groups = groups
        self._ratios = None
        mean_weights = None
        if weights is not None:
            max_weights = np.zeros(len(group_sizes))
            np.maximum.at(max_weights, groups, weights)
            # Exactly 1 if all the weights in a group are equal.
            scaled_weights = weights / np.where(max_weights, max_weights, 1)[groups]
            mean_scaled_weights = np.bincount(groups, scaled_weights) / group_sizes.clip(1)
            self._ratios = scaled_weights / np.where(group_sizes, mean_scaled_weights, 1)[groups]
            mean_weights = max_weights * mean_scaled_weights
        self.of_groups = make_group_sampler(mean_weights)
        self.n_draws = min(
            2 * int(group_sizes.max()) * (self.of_groups.n_draws or len(group_sizes)),
            MAX_SAMPLE_SIZE,
        )

    def derive_member_seeds(self, seeds: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return self.of_groups.derive_member_seeds(seeds)

    def draw_sample_counts(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.int32]:
        sample_counts = self.of_groups.draw_sample_counts(seeds, cancel_flag).take(
            self._groups, axis=1
        )
        if self._ratios is not None:
            active_rows = self.active_rows
            ratios = self._ratios[self.active_rows]
            for member_counts, seed in zip(sample_counts, seeds.tolist(), strict=True):
                scaled_counts = _scale_sample_counts(member_counts[active_rows], ratios, [seed])
                member_counts.fill(0)
                member_counts[active_rows] = scaled_counts
        return sample_counts

    def compute_in_bag(
        self, seeds: NDArray[np.uint64], cancel_flag: NDArray | None = None
    ) -> NDArray[np.bool_]:
        return self.of_groups.compute_in_bag(seeds, cancel_flag).take(self._groups, axis=1)


def is_disjoint(sampler: RowSampler) -> bool:
    """Return whether `sampler` forms disjoint partitions of rows or of groups."""
    return isinstance(
        sampler.of_groups if isinstance(sampler, GroupSampler) else sampler, DisjointSampler
    )
