import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from bagwood.members.distance import neighbor_search, neighbors
from both_paths import fit_batched_and_individually, uses_batched_backend
from distance_cases import (
    CASES,
    assert_backends_agree,
    assert_same_members,
    make_bagging,
    make_distance_dataset,
)

TOLERANCE = 1e-10


def make_knn(n_classes, **parameters):
    return (KNeighborsClassifier if n_classes else KNeighborsRegressor)(**parameters)


@pytest.fixture(params=["tree", "products"])
def search_strategy(request, monkeypatch):
    if request.param == "products":
        monkeypatch.setattr(neighbor_search, "_MAX_TREE_FEATURES", 0)
        monkeypatch.setattr(neighbor_search, "_MAX_CACHED_ELEMENTS", 0)


@pytest.mark.parametrize(("sampling_case", "n_classes"), CASES)
def test_batched_matches_individual_for_all_sampling_cases(sampling_case, n_classes):
    learner = make_knn(n_classes, weights="uniform" if n_classes == 2 else "distance")
    X, y, X_new = make_distance_dataset(n_classes)
    X_new[:5] = X[:5]  # Neighbors at distance 0 get all the weight.
    assert_same_members(
        *assert_backends_agree(make_bagging(learner), X, y, X_new, TOLERANCE, sampling_case),
        X_new,
        TOLERANCE,
    )


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_hard_voting_matches_with_unsampled_classes(weights):
    X, y, X_new = make_distance_dataset(3)
    y[y == 1], y[:2], X_new[:2] = 0, 1, X[:2] + 0.01
    model = make_bagging(make_knn(3, n_neighbors=2, weights=weights), voting="hard", max_samples=30)
    batched, individual = assert_backends_agree(model, X, y, X_new, TOLERANCE)
    assert {len(member.classes_) for member in batched.estimators_} == {2, 3}
    assert_same_members(batched, individual, X_new, TOLERANCE)


@pytest.mark.parametrize("n_neighbors", [1, 7, 120])
def test_batched_matches_individual_with_multiple_outputs(n_neighbors):
    X, y, X_new = make_distance_dataset(0)
    y = np.column_stack([y, X[:, 2], y**2])
    fits = assert_backends_agree(
        make_bagging(make_knn(0, n_neighbors=n_neighbors)), X, y, X_new, TOLERANCE
    )
    assert_same_members(*fits, X_new, TOLERANCE)


@pytest.mark.parametrize(
    "settings",
    [
        {"p": 1},
        {"p": 3, "algorithm": "ball_tree"},
        {"metric": "cosine"},
        {"metric_params": {"w": np.arange(1.0, 5)}},
        {"metric": "seuclidean", "metric_params": {"V": np.arange(1.0, 5)}},
    ],
)
def test_batched_matches_individual_with_other_metrics(settings):
    model = make_bagging(make_knn(0, weights="distance", **settings))
    assert_backends_agree(model, *make_distance_dataset(0), 1e-8, "groups")


def test_boolean_metric_does_not_warn_of_conversion():
    X, y, X_new = make_distance_dataset(2)
    model = make_bagging(make_knn(2, metric="jaccard", algorithm="brute")).fit(X > 0, y)
    assert uses_batched_backend(model)
    model.predict(X_new > 0)


@pytest.mark.parametrize("sampling_case", ["bootstrap", "subsets"])
def test_batched_matches_individual_on_sparse_input(sampling_case):
    X, y, X_new = make_distance_dataset(3)
    X, X_new = scipy.sparse.csr_array(X), scipy.sparse.csc_matrix(X_new)
    batched, _ = assert_backends_agree(
        make_bagging(make_knn(3)), X, y, X_new, TOLERANCE, sampling_case
    )
    assert_array_equal(batched.predict_proba(X_new.toarray()), batched.predict_proba(X_new))


@pytest.mark.usefixtures("search_strategy")
@pytest.mark.parametrize("defect", ["offset", "far clusters", "scales", "collinear"])
def test_ill_conditioned_columns_do_not_reduce_precision(defect):
    X, y, X_new = make_distance_dataset(0)
    for rows in (X, X_new):
        if defect == "offset":
            rows += 1e10
        elif defect == "far clusters":
            rows[:, 3] = (rows[:, 3] > 0) * 1e9
        elif defect == "scales":
            rows *= [1e-8, 1, 1e4, 1e8]
        else:
            rows[:, 1:] = rows[:, :1] * [2, 0, -1]
    # scikit-learn's k-d tree subtracts coordinates directly, so it is exact.
    model = make_bagging(make_knn(0, weights="distance", algorithm="kd_tree"))
    assert_backends_agree(model, X, y, X_new, TOLERANCE)


@pytest.mark.usefixtures("search_strategy")
def test_predictions_are_invariant_to_batch_size_n_jobs_and_search_depth(monkeypatch):
    X, y, X_new = make_distance_dataset(0)
    model = make_bagging(make_knn(0), max_samples=20).fit(X, y)
    expected = model.predict(X_new)
    assert_allclose([model.predict(row[None])[0] for row in X_new[:8]], expected[:8], TOLERANCE)
    monkeypatch.setattr(neighbors, "_BLOCK_ROWS", 16)
    monkeypatch.setattr(neighbors, "_MAX_NEIGHBOR_ELEMENTS", 50)
    monkeypatch.setattr(neighbors, "gammainccinv", lambda *_: 0.01)
    assert_allclose(model.set_params(n_jobs=2).fit(X, y).predict(X_new), expected, TOLERANCE)


@pytest.mark.parametrize("n_rows", [1, 15, 16, 17, 256, 257, 5000])
@pytest.mark.parametrize("n_values", [1, 3, 10**9])
def test_tree_search_matches_brute_force(n_rows, n_values):
    rng = np.random.default_rng(n_rows)
    X, queries = np.split(rng.integers(n_values, size=(n_rows + 20, 3)).astype(float), [n_rows])
    search, distances = neighbor_search.ShuffledNeighborSearch(make_knn(0), X), cdist(queries, X)
    assert_array_equal(search.get_training_rows(), X)
    for depth in {1, min(10, n_rows), n_rows}:
        actual, rows = search.find_neighbors(queries, depth)
        assert_allclose(actual, np.sort(distances)[:, :depth], 1e-14)
        assert_allclose(actual, np.take_along_axis(distances, rows, 1), 1e-14)
        assert np.diff(np.sort(rows)).all()


def test_overflowing_distances_give_valid_probabilities():
    X, y, X_new = make_distance_dataset(2)
    assert_allclose(
        make_bagging(make_knn(2)).fit(X * 1e200, y).predict_proba(X_new * 1e200).sum(axis=1), 1
    )


@pytest.mark.usefixtures("search_strategy")
def test_model_pickles_and_copies_training_data():
    X, y, X_new = make_distance_dataset(0)
    model = make_bagging(make_knn(0), bootstrap=False).fit(X, y)
    before = model.predict(X_new)
    X[:], y[:] = 0, 0
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X_new), before)


def test_unsupported_parameters_use_individual_backend():
    X, y, _ = make_distance_dataset(0)
    assert not uses_batched_backend(make_bagging(make_knn(0, weights=np.exp)).fit(X, y))
    with pytest.raises(ValueError, match="n_neighbors <= n_samples_fit"):
        make_bagging(make_knn(0), max_samples=4).fit(X, y).predict(X)
    with pytest.raises(ValueError, match="member 0"):
        make_bagging(make_knn(0, metric="cosine", algorithm="kd_tree")).fit(X, y)


def average_over_ties(X, y, query, n_neighbors):
    """Return the k-NN mean, dividing the remaining weight among rows tied at the k-th distance."""
    distances = cdist([query], X)[0]
    kth_distance = np.sort(distances)[n_neighbors - 1]
    nearer, tied = y[distances < kth_distance], y[distances == kth_distance]
    return (nearer.sum() + (n_neighbors - len(nearer)) * tied.mean()) / n_neighbors


@pytest.mark.usefixtures("search_strategy")
@pytest.mark.parametrize("sampling_params", [{}, {"sampling": "disjoint"}])
@pytest.mark.parametrize("n_values", [1, 2, 5])
def test_tied_neighbors_are_weighted_equally(n_values, sampling_params):
    rng = np.random.default_rng(n_values)
    X, y = rng.integers(n_values, size=(150, 3)) * 1.0, rng.normal(size=150)
    model = make_bagging(make_knn(0), **sampling_params).fit(X, y)
    member_predictions = [
        [average_over_ties(X[rows], y[rows], query, 5) for query in X[:20]]
        for rows in model.estimators_samples_
    ]
    assert_allclose(model.predict(X[:20]), np.mean(member_predictions, axis=0), atol=TOLERANCE)


@pytest.mark.usefixtures("search_strategy")
def test_sorted_targets_do_not_bias_ties():
    X, y = np.zeros((3000, 2)), np.arange(3000) >= 900
    for model in fit_batched_and_individually(make_bagging(make_knn(2), 60), X, y):
        assert model.predict_proba(X[:1])[0, 1] == pytest.approx(0.7, abs=0.1)
