"""Tests of the public behavior of IsolationForest."""

import functools
import inspect
import multiprocessing
import os
import pickle
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.ensemble
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from bagwood import IsolationForest
from reference_isolation import compute_average_path_length

make_forest = functools.partial(IsolationForest, n_estimators=25, random_state=0)
ROW_IDS = np.arange(40)
X_LINEAR = ROW_IDS[:, None] * 1.0
X_HEAVY_TAILED = np.random.default_rng(0).standard_t(3, size=(600, 5))
assert_same = np.testing.assert_array_equal


def fit_and_score(X, sample_weight=None, **parameters):
    return make_forest(**parameters).fit(X, sample_weight=sample_weight).anomaly_score(X)


# Compatibility with scikit-learn


def test_parameters_match_sklearn_and_are_documented():
    reference = sklearn.ensemble.IsolationForest().get_params()
    assert IsolationForest().get_params() == reference | {"categorical_features": "auto"}
    assert all(
        f"\n{name} : " in IsolationForest.__doc__
        for name in inspect.signature(IsolationForest).parameters
    )


@pytest.mark.parametrize(
    "parameters", [{}, {"bootstrap": True}, {"max_features": 2, "max_samples": 0.9}]
)
def test_scores_match_sklearn_within_sampling_error(parameters):
    parameters = parameters | {"n_estimators": 300, "random_state": 0}
    reference = (
        sklearn.ensemble.IsolationForest(**parameters)
        .fit(X_HEAVY_TAILED)
        .score_samples(X_HEAVY_TAILED)
    )
    errors = (
        IsolationForest(**parameters).fit(X_HEAVY_TAILED).score_samples(X_HEAVY_TAILED) - reference
    )
    assert abs(errors.mean()) < 0.006
    assert errors.std() < 0.012


def test_scoring_methods_are_consistent():
    model = make_forest(contamination=0.1).fit(X_HEAVY_TAILED)
    anomaly_scores = model.anomaly_score(X_HEAVY_TAILED)
    assert_same(model.score_samples(X_HEAVY_TAILED), -anomaly_scores)
    assert_same(model.decision_function(X_HEAVY_TAILED), -anomaly_scores - model.offset_)
    assert_same(
        model.predict(X_HEAVY_TAILED),
        np.where(anomaly_scores > np.quantile(anomaly_scores, 0.9), -1, 1),
    )
    assert_same(
        make_forest(contamination=0.1).fit_predict(X_HEAVY_TAILED), model.predict(X_HEAVY_TAILED)
    )
    assert_same(make_forest().fit_predict(X_HEAVY_TAILED), np.where(anomaly_scores > 0.5, -1, 1))


@pytest.mark.parametrize("max_features", [1.0, 2])
def test_members_predict_path_lengths_of_score(max_features):
    X = np.c_[X_HEAVY_TAILED[:, :2], np.arange(600) % 3, X_HEAVY_TAILED[:, 2].round()]
    X[::9, 1] = np.nan
    model = make_forest(max_features=max_features, categorical_features=[2, 3]).fit(X)
    pairs = zip(model, model.estimators_features_, strict=True)
    paths = np.mean([member.predict(X[:, features]) for member, features in pairs], axis=0)
    np.testing.assert_allclose(
        model.anomaly_score(X), 2 ** (-paths / compute_average_path_length(256))
    )
    assert (len(model), model[0].max_depth, model.estimator_.max_depth) == (25, 8, 8)
    assert {len(set(rows)) for rows in model.estimators_samples_} == {model.max_samples_} == {256}


@pytest.mark.parametrize("parameters", [{}, {"max_features": 3}])
def test_shap_and_treelite_reproduce_scores(parameters):
    shap, treelite = pytest.importorskip("shap"), pytest.importorskip("treelite")
    X = X_HEAVY_TAILED.copy()
    X[::7, 0], X[3, 1], X[4, 2] = np.nan, np.inf, -np.inf
    model = make_forest(**parameters).fit(X)
    explainer = shap.TreeExplainer(model)
    paths = explainer.shap_values(X).sum(axis=1) + explainer.expected_value
    np.testing.assert_allclose(
        2 ** (-paths / compute_average_path_length(256)), model.anomaly_score(X), rtol=1e-6
    )
    exported = treelite.gtil.predict(treelite.sklearn.import_model(model), X).ravel()
    np.testing.assert_allclose(exported, model.anomaly_score(X), rtol=1e-6)


@pytest.mark.parametrize("state", [0, 2**32 - 1, np.int16(7)])
def test_fast_seed_matches_check_random_state(state):
    expected = check_random_state(state).randint(2**63, dtype=np.int64)
    assert IsolationForest(random_state=state)._draw_seed() == expected


# Rows


@pytest.mark.parametrize("bootstrap", [False, True])
@pytest.mark.parametrize("n_rows", [1, 2, 40, 1000])
def test_identical_rows_score_exactly_one_half(n_rows, bootstrap):
    X = np.ones((n_rows, 2))
    model = make_forest(bootstrap=bootstrap).fit(X)
    assert set(model.score_samples(X)) == {-0.5}
    assert set(model.predict(X)) == {1}


def test_equal_rows_get_equal_labels():
    labels = make_forest(contamination=0.2).fit_predict(np.r_[np.zeros(38), 9, 9][:, None])
    assert np.flatnonzero(labels == -1).tolist() == [38, 39]


@pytest.mark.parametrize("bootstrap", [False, True])
@pytest.mark.parametrize(
    "weights", [(ROW_IDS > 0) * 1.0, ROW_IDS * 1.0, 10.0 ** (7 * ROW_IDS) * (ROW_IDS > 0)]
)
def test_zero_weight_rows_are_excluded(weights, bootstrap):
    make = functools.partial(make_forest, bootstrap=bootstrap, contamination=0.3)
    model, subset_model = (
        make().fit(X_LINEAR, None, weights),
        make().fit(X_LINEAR[1:], None, weights[1:]),
    )
    assert 0 not in np.concatenate(model.estimators_samples_)
    assert np.isfinite(model.score_samples(X_LINEAR)).all()
    assert_same(model.decision_function(X_LINEAR), subset_model.decision_function(X_LINEAR))


def test_zero_weight_row_accepts_infinity():
    weights = np.r_[0, np.ones(len(X_LINEAR) - 1)]
    model = make_forest().fit(np.r_[[[np.inf]], X_LINEAR[1:]], sample_weight=weights)
    assert_same(
        model.anomaly_score(X_LINEAR),
        make_forest().fit(X_LINEAR, None, weights).anomaly_score(X_LINEAR),
    )


def test_low_weight_rows_get_higher_scores():
    X, weights = np.r_[X_HEAVY_TAILED, X_HEAVY_TAILED + 20], np.repeat([1, 0.01], 600)
    assert np.median(fit_and_score(X, weights)[600:]) > np.median(fit_and_score(X)[600:]) + 0.1


def test_excess_max_samples_is_clipped_with_warning():
    with pytest.warns(UserWarning, match="max_samples will be set to n_samples") as caught:
        assert make_forest(max_samples=10**30).fit(X_LINEAR).max_samples_ == 40
    assert caught[0].filename == __file__
    assert make_forest(max_samples=1e-9).fit(X_LINEAR).max_samples_ == 1


# Columns


@pytest.mark.parametrize(
    "X", [X_LINEAR + 1.7e9, X_LINEAR * 1e-9, X_LINEAR * 1e39, (X_LINEAR - 20) * 8e306]
)
def test_scores_are_invariant_to_scale_and_offset(X):
    assert_same(fit_and_score(X), fit_and_score(X_LINEAR))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
def test_scores_are_invariant_to_dtype(dtype):
    X = np.random.default_rng(0).integers(256, size=(100, 3)) * 1.0
    assert_same(make_forest().fit(X).anomaly_score(X.astype(dtype)), fit_and_score(X))


def test_infinity_is_more_extreme_than_finite_values():
    X = X_HEAVY_TAILED[:200, :1].copy()
    X[:2, 0] = np.inf, -np.inf
    assert set(np.argsort(fit_and_score(X))[-2:]) == {0, 1}
    model = make_forest().fit(X_HEAVY_TAILED[:, :1])
    assert_same(model.anomaly_score(X[:2]), model.anomaly_score([[1e300], [-1e300]]))


def test_value_missing_only_at_predict_follows_larger_child():
    for common in (0, 1):
        model = make_forest().fit(np.where(X_LINEAR < 35, common, 1 - common))
        missing, majority, rare = model.anomaly_score([[np.nan], [common], [1 - common]])
        assert missing == majority < rare


def test_missing_value_in_constant_column_is_outlier():
    frame = pd.DataFrame({"a": pd.array([None] + [1] * 39, dtype="Int64")})
    assert make_forest().fit_predict(frame).tolist() == [-1] + [1] * 39


def test_categories_match_by_value():
    model = make_forest().fit(pd.DataFrame({"c": pd.Categorical(list("aaaaaaabbc") * 4)}))
    reordered = pd.DataFrame({"c": pd.Categorical(list("cba"), categories=list("cba"))})
    c, b, a = model.anomaly_score(reordered)
    assert_same(model.anomaly_score(pd.DataFrame({"c": list("abc")})), [a, b, c])
    assert a < b < c


@pytest.mark.parametrize("n_levels", [2, 20])
def test_unseen_category_is_scored_as_missing_and_anomalous(n_levels):
    model = make_forest().fit(pd.DataFrame({"c": (np.arange(600) % n_levels).astype(str)}))
    unseen, missing, *seen = model.anomaly_score(pd.DataFrame({"c": ["z", None, "0", "1"]}))
    assert unseen == missing > max(seen) + 0.2


@pytest.mark.parametrize("n_rare", [2, 20])
def test_rare_category_is_anomalous_among_numeric_columns(n_rare):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2000, 4))).add_prefix("x")
    frame["c"] = ["rare"] * n_rare + list(rng.choice(list("abcdef"), 2000 - n_rare))
    anomaly_scores = fit_and_score(frame, n_estimators=100)
    assert np.median(anomaly_scores[:n_rare]) > np.quantile(anomaly_scores, 0.95)


def test_identifier_column_keeps_outlier_rate_and_model_size_low():
    frame = pd.DataFrame(
        {"x": np.resize(X_HEAVY_TAILED, 20_000), "name": np.arange(20_000).astype(str)}
    )
    model = make_forest().fit(frame)
    assert np.mean(model.predict(frame) == -1) < 0.35
    assert len(pickle.dumps(model)) < 25 * 20_000


def test_dates_match_by_instant():
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=40).as_unit("s"), "x": ROW_IDS})
    model = make_forest().fit(frame)
    assert_same(
        model.anomaly_score(frame.astype({"t": "datetime64[ns]"})),
        fit_and_score(np.c_[ROW_IDS, ROW_IDS]),
    )
    with pytest.raises(ValueError, match="order"):
        model.predict(frame[["x", "t"]])


def test_read_only_and_sparse_input_give_the_same_scores():
    X = np.where(abs(X_HEAVY_TAILED) > 1, X_HEAVY_TAILED, 0).astype(np.float32)
    X[5, 2] = np.nan
    int64_indexed = scipy.sparse.csr_array(X)
    int64_indexed.indices, int64_indexed.indptr = (
        int64_indexed.indices.astype(np.int64),
        int64_indexed.indptr.astype(np.int64),
    )
    expected = fit_and_score(X)
    X.setflags(write=False)
    for form in (X, int64_indexed, scipy.sparse.csc_matrix(X)):
        assert_same(fit_and_score(form), expected)


def test_sparse_input_is_not_densified():
    X = scipy.sparse.random_array((3000, 200_000), density=2e-5, format="csr", rng=0)
    fit_and_score(X[:9])
    tracemalloc.start()
    fit_and_score(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # Even one tree's 256 rows would take 400 MB.


# Concurrency, pickling, warm starts and failures


def test_scores_are_invariant_to_n_jobs_and_batch_size():
    X = np.random.default_rng(0).normal(size=(9000, 3))
    for parameters in ({"n_estimators": 600}, {"max_samples": 1.0, "max_features": 2}):
        expected = fit_and_score(X, n_jobs=1, **parameters)
        assert_same(fit_and_score(X, n_jobs=3, **parameters), expected)
        with ThreadPoolExecutor(3) as pool:
            batch_scores = pool.map(
                make_forest(**parameters).fit(X).anomaly_score, np.split(X, [1, 99, 700])
            )
        assert_same(np.concatenate(list(batch_scores)), expected)


def test_pickle_excludes_derived_state():
    X = np.random.default_rng(0).normal(size=(50_000, 3))
    model = make_forest().fit(X)
    size = len(pickle.dumps(model))
    expected, n_nodes = model.anomaly_score(X), sum(member.tree_.node_count for member in model)
    assert len(pickle.dumps(model)) == size < 30 * n_nodes
    loaded = pickle.loads(pickle.dumps(model))
    assert_same(loaded.anomaly_score(X), expected)
    assert_same(loaded.estimators_samples_, model.estimators_samples_)


def test_warm_start_matches_single_fit():
    model = make_forest(n_estimators=10, warm_start=True, max_features=3, contamination=0.1).fit(
        X_HEAVY_TAILED
    )
    first, single_fit = model[0], make_forest(max_features=3, contamination=0.1).fit(X_HEAVY_TAILED)
    assert model.set_params(n_estimators=25).fit(X_HEAVY_TAILED)[0] is first
    assert_same(
        model.decision_function(X_HEAVY_TAILED), single_fit.decision_function(X_HEAVY_TAILED)
    )
    assert_same(model.estimators_features_, single_fit.estimators_features_)
    with pytest.warns(UserWarning, match="does not fit new trees"):
        assert model.set_params(contamination="auto").fit(X_HEAVY_TAILED).offset_ == -0.5
    with pytest.raises(ValueError, match="must be larger or equal"):
        model.set_params(n_estimators=5).fit(X_HEAVY_TAILED)
    with pytest.raises(ValueError, match="expecting 5 features"):
        model.set_params(n_estimators=30).fit(X_LINEAR)


def test_warm_start_preserves_category_codes_and_score_normalization():
    model = make_forest(warm_start=True).fit(pd.DataFrame({"c": ["b"] * 39 + ["c"]}))
    model.set_params(n_estimators=26).fit(pd.DataFrame({"c": ["a"] * 20 + ["b"] * 20}))
    assert model.predict(pd.DataFrame({"c": ["b", "c"]})).tolist() == [1, -1]
    model = make_forest(warm_start=True).fit(np.ones((40, 1)))
    assert model.set_params(n_estimators=50).fit(np.ones((900, 1))).anomaly_score([[1]]) == 0.5


@pytest.mark.parametrize(
    ("parameters", "weights", "message"),
    [
        ({"max_samples": 1.5}, None, "max_samples"),
        ({"max_features": 0}, None, "max_features"),
        ({"max_features": 6}, None, "max_features"),
        ({"contamination": 0.6}, None, "contamination"),
        ({"random_state": -1}, None, "random_state"),
        ({"categorical_features": [7]}, None, "categorical_features"),
        ({}, np.zeros(600), "non-zero"),
        ({}, np.ones(599), "inconsistent numbers"),
    ],
)
def test_failed_fit_reports_cause_and_preserves_state(parameters, weights, message):
    model = make_forest(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(X_HEAVY_TAILED, sample_weight=weights)
    with pytest.raises(NotFittedError):
        model.predict(X_HEAVY_TAILED)
    model = make_forest().fit(X_LINEAR).set_params(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(X_HEAVY_TAILED, sample_weight=weights)
    assert_same(model.anomaly_score(X_LINEAR), fit_and_score(X_LINEAR))


def test_verbose_shows_progress(capsys):
    make_forest(verbose=1).fit(X_LINEAR)
    assert "25/25" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_sigint_interrupts_fit(n_jobs):
    X = np.random.default_rng(0).normal(size=(500_000, 2))
    model, n_threads = make_forest(n_jobs=n_jobs).fit(X), threading.active_count()
    timer, start = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)), time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            model.set_params(n_estimators=2000, max_samples=1.0).fit(X)
    finally:
        timer.cancel()
        timer.join()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert time.monotonic() - start < 2
    assert (len(model), threading.active_count()) == (25, n_threads)


def _score_on_threads():
    return fit_and_score(X_HEAVY_TAILED, n_estimators=600, n_jobs=2)


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")  # Other libraries' threads may be alive.
def test_forked_child_fits_and_scores():
    expected = _score_on_threads()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same(pool.apply_async(_score_on_threads).get(60), expected)
