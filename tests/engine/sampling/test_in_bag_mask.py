import numpy as np
import pytest

import reference
from bagwood.engine.prediction.member_predictor import TreeMemberPredictor
from bagwood.engine.prediction.predict import predict_means
from bagwood.engine.sampling.in_bag_mask import compute_in_bag_mask, count_oob_members
from bagwood.engine.sampling.sampler import SimpleSampler
from reference import grow_trees, make_noisy_dataset


def predict_out_of_bag(grown, n_threads):
    """Return the out-of-bag means, after checking them against the out-of-bag sums."""
    predictor = TreeMemberPredictor(grown.trees, grown.table, False, n_threads)
    in_bag_mask = compute_in_bag_mask(grown.sampling, grown.seeds.draws, n_threads)
    means, _, counts = predictor.compute_statistics(1.0, in_bag_mask)
    totals = predictor.sum_predictions(
        in_bag_mask, count_oob_members(in_bag_mask, grown.table.n_rows, n_threads)
    )
    np.testing.assert_allclose(np.nan_to_num(means) * counts[:, None], totals, atol=1e-14)
    return means if grown.trees.n_classes else means[:, 0]


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("seed", range(3))
def test_oob_prediction_is_mean_of_oob_trees(criterion, seed):
    X, y = make_noisy_dataset(seed, criterion, n_rows=203)
    grown = grow_trees(X, y, criterion, n_trees=4, min_rows_leaf=2)
    predictions = reference.predict_per_tree(grown, y, X)
    predictions[grown.weights > 0] = np.nan
    expected = np.ma.masked_invalid(predictions).mean(axis=0).filled(np.nan)
    assert np.isnan(expected).any()
    actual = predict_out_of_bag(grown, 2)
    np.testing.assert_allclose(actual, expected, atol=1e-14)


def test_blocked_prediction_excludes_in_bag_rows():
    X, y = make_noisy_dataset(0, "squared_error", n_rows=50_003)
    grown = grow_trees(X, y, "squared_error", n_trees=1, max_depth=4)
    actual = predict_out_of_bag(grown, 3)
    all_predictions = predict_means(grown.trees, grown.table, 1, False)
    np.testing.assert_array_equal(actual, np.where(grown.weights[0], np.nan, all_predictions))


@pytest.mark.parametrize(("n_members", "n_rows"), [(1, 1), (600, 37), (3, 70_001)])
def test_oob_member_counts_match_sample_counts(n_members, n_rows):
    sampling, seeds = SimpleSampler(n_rows, n_rows, None), np.arange(n_members, dtype=np.uint64)
    actual = count_oob_members(compute_in_bag_mask(sampling, seeds, 2), n_rows, 2)
    np.testing.assert_array_equal(
        actual[:, 0], (sampling.draw_sample_counts(seeds) == 0).sum(axis=0)
    )
