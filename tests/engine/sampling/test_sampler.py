import itertools
import pickle
from collections import Counter

import numpy as np
import pytest

from bagwood.engine.grower.forest import Seeds
from bagwood.engine.sampling.sampler import SimpleSampler

SEEDS = Seeds.from_seed(0, 200).draws


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_sample_counts_are_proportional_to_weights(scale):
    weights = np.array([0, 1, 1, 2, 0.01, 30, 0, 6])
    counts = SimpleSampler(8, 5000, weights * scale).draw_sample_counts(SEEDS)
    assert (counts.sum(axis=1) == 5000).all()
    expected = 200 * 5000 * weights / weights.sum()
    assert (np.abs(counts.sum(axis=0) - expected) <= 4 * np.sqrt(expected)).all()


def test_bootstrap_oob_fraction_is_one_over_e():
    counts = SimpleSampler(1000, 1000, None).draw_sample_counts(SEEDS)
    assert np.mean(counts == 0) == pytest.approx(1 / np.e, abs=0.004)
    assert np.abs(np.corrcoef(counts) - np.eye(200)).max() < 0.16


def test_zero_weight_rows_do_not_change_other_sample_counts():
    weights = np.array([0, 3, 3, 0, 3.0])
    counts = SimpleSampler(5, 9, weights).draw_sample_counts(SEEDS)
    np.testing.assert_array_equal(
        counts[:, weights > 0], SimpleSampler(3, 9, None).draw_sample_counts(SEEDS)
    )
    assert SimpleSampler(5, None, weights).draw_sample_counts(SEEDS[:1]).tolist() == [
        [0, 1, 1, 0, 1]
    ]


def test_more_trees_preserve_earlier_seeds():
    np.testing.assert_array_equal(Seeds.from_seed(0, 5).draws, SEEDS[:5])


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("n_draws", [None, 1, 3, 5])
@pytest.mark.parametrize("weights", [None, [0, 1, 1, 1, 0, 1, 1], [3, 0, 1, 2, 0, 1e-9, 1e-9]])
def test_sampled_rows_match_sample_counts(replace, n_draws, weights):
    sampler = SimpleSampler(7, n_draws, weights and np.array(weights, float), replace)
    rows, counts = sampler.draw_rows(SEEDS), sampler.draw_sample_counts(SEEDS)
    assert rows.dtype == np.int32
    np.testing.assert_array_equal(
        [np.bincount(member_rows, minlength=7) for member_rows in rows], counts
    )
    assert replace or counts.max() == 1
    assert weights is None or not counts[:, np.equal(weights, 0)].any()
    np.testing.assert_array_equal(sampler.draw_rows(SEEDS[7:9]), rows[7:9])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sampler)).draw_rows(SEEDS), rows)


@pytest.mark.parametrize(
    "weights", [[1, 1, 1, 1, 1], [1, 2, 3, 4, 5], [60, 1, 2, 3, 1], [1e300, 1e-300, 3e-300, 2e-300]]
)
def test_subset_probabilities_match_sequential_sampling(weights):
    weights, seeds, probabilities = (
        np.array(weights, float),
        Seeds.from_seed(0, 4000).draws,
        Counter(),
    )
    for order in itertools.permutations(range(len(weights)), 3):
        steps = [weights[row] / np.delete(weights, order[:i]).sum() for i, row in enumerate(order)]
        probabilities[frozenset(order)] += np.prod(steps)
    observed = Counter(
        map(frozenset, SimpleSampler(len(weights), 3, weights, False).draw_rows(seeds).tolist())
    )
    assert observed.keys() <= probabilities.keys()
    for subset, probability in probabilities.items():
        assert abs(observed[subset] - probability * len(seeds)) <= 4 * np.sqrt(
            probability * len(seeds)
        )


def test_subset_larger_than_active_rows_raises():
    with pytest.raises(ValueError, match="3 of 2 rows"):
        SimpleSampler(3, 3, np.array([1.0, 0, 1]), replace=False)


def test_unweighted_sampler_pickle_is_small():
    sampler = SimpleSampler(100_000, 100_000, None)
    assert len(sampler.active_rows) == 100_000
    assert len(pickle.dumps(sampler)) < 200
