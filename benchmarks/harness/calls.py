"""Benchmarks of each public call except a forest's fit and predict, with the closest peer call.

A job factory takes (X, y), does the untimed setup, and returns the job to time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import quantile_forest
import scipy.sparse
import shap
import sklearn.ensemble
import sklearn.tree
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils import _safe_indexing, get_tags

import bagwood
from bagwood import inspection

type Job = Callable[[], object]
type JobFactory = Callable[[Any, np.ndarray], Job]

N_MEMBERS = 10
EXPLAINED_ROWS = 100  # For calls that are slow for each row.
N_ROUNDS = 5
OOB_FRACTION = 0.37  # The expected fraction of rows that are out of bag for a tree.


class Call(NamedTuple):
    """A bagwood call and its peer, which is scikit-learn unless `title` names another."""

    title: str
    ours: JobFactory
    peer: JobFactory
    classifies: bool = True
    takes_sparse: bool = True  # Whether both libraries accept sparse input.


def _build_ensemble(library: Any, name: str, **parameters: Any) -> Any:
    return getattr(library, name)(**{"n_estimators": N_MEMBERS, "random_state": 0} | parameters)


def _build_forest(library: Any, **parameters: Any) -> Any:
    return _build_ensemble(library, "RandomForestClassifier", **parameters)


def _make_fit_predict_factory(model: Any, method: str = "predict", **arguments: Any) -> JobFactory:
    return lambda X, y: lambda: getattr(clone(model).fit(X, y), method)(X[:2000], **arguments)


def _make_tree_call(name: str, peer: str = "", **parameters: Any) -> Call:
    peer_model = getattr(sklearn.tree, peer or name)(random_state=0, **parameters)
    title = f"{name} (an entropy tree)" if peer else name
    bagwood_side = getattr(bagwood, name)()
    takes_sparse = get_tags(bagwood_side).input_tags.sparse
    return Call(
        title,
        _make_fit_predict_factory(bagwood_side),
        _make_fit_predict_factory(peer_model),
        "Regressor" not in name,
        takes_sparse,
    )


def _make_ensemble_call(title: str, name: str, method: str = "predict", **parameters: Any) -> Call:
    models = (
        _build_ensemble(library, name, **parameters) for library in (bagwood, sklearn.ensemble)
    )
    return Call(
        title,
        *(_make_fit_predict_factory(model, method) for model in models),
        "Regressor" not in name,
    )


def _make_fitted_model_call(
    title: str, bagwood_side: Callable, peer: Callable, make: Callable = _build_forest
) -> Call:
    """Return a `Call` that times a function of (model, X, y) on each library's fitted model.

    Both use one thread, because most of the peer functions are single-threaded.
    """

    def make_factory(method: Callable, library: Any) -> JobFactory:
        return lambda X, y: partial(method, make(library).fit(X, y).set_params(n_jobs=1), X, y)

    return Call(title, make_factory(bagwood_side, bagwood), make_factory(peer, sklearn.ensemble))


def _to_dense(X: Any) -> np.ndarray:
    return X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)


def _to_tree_input(X: Any) -> Any:
    """Convert `X` as scikit-learn's forests do before they pass it to their trees."""
    return X if scipy.sparse.issparse(X) else np.asarray(X, np.float32)


def _predict_members(forest: Any, X: Any, _: Any) -> list[np.ndarray]:
    rows = _to_tree_input(X)
    return [tree.predict_proba(rows) for tree in forest.estimators_]


def _compute_oob_curve(forest: Any, X: Any, y: np.ndarray) -> list[float]:
    rows, votes, errors = _to_tree_input(X), np.zeros((len(y), len(forest.classes_))), []
    for tree, in_bag_rows in zip(forest.estimators_, forest.estimators_samples_, strict=True):
        oob_rows = np.flatnonzero(np.bincount(in_bag_rows, minlength=len(y)) == 0)
        votes[oob_rows] += tree.predict_proba(rows[oob_rows])
        errors.append(np.mean(votes.argmax(axis=1) != y, where=votes.any(axis=1)))
    return errors


def _count_shared_leaves(forest: Any, X: Any, _: Any) -> Any:
    """Count the shared leaves of all row pairs, without selecting nearest neighbors."""
    leaves = forest.apply(X)
    leaves += np.arange(N_MEMBERS) * (leaves.max() + 1)
    starts = np.arange(len(leaves) + 1) * N_MEMBERS
    reached = scipy.sparse.csr_array((np.ones(leaves.size, np.float32), leaves.ravel(), starts))
    return reached @ reached.T


def _compute_shap(model: Any, X: Any, _: Any) -> Any:
    return shap.TreeExplainer(model).shap_values(
        _to_dense(X[:EXPLAINED_ROWS]), check_additivity=False
    )


def _compute_permutation_importance(model: Any, X: Any, y: np.ndarray) -> Any:
    return permutation_importance(
        model, _to_dense(X), y, n_repeats=1, n_jobs=1, max_samples=OOB_FRACTION
    )


def _make_refit_job(X: Any, y: np.ndarray) -> Job:
    """Return a job with the fits of `bias_variance`, each on a third of the rows, and no sums."""

    def job() -> None:
        for round_index in range(N_ROUNDS):
            for others, third in KFold(3, shuffle=True, random_state=round_index).split(y):
                tree = sklearn.tree.DecisionTreeClassifier().fit(_safe_indexing(X, third), y[third])
                tree.predict(_safe_indexing(X, others))

    return job


def _make_bias_variance_job(X: Any, y: np.ndarray) -> Job:
    tree = bagwood.DecisionTreeClassifier()
    return partial(inspection.bias_variance, tree, X, y, n_rounds=N_ROUNDS)


def _make_boruta_job(X: Any, y: np.ndarray) -> Job:
    """Return a job with Boruta's fits: each round adds shuffled copies of the columns."""

    def job() -> None:
        rows, rng = _to_dense(X), np.random.default_rng(0)
        for _ in range(2):
            _build_forest(sklearn.ensemble).fit(np.c_[rows, rng.permuted(rows, axis=0)], y)

    return job


def _make_fusion_job(X: Any, y: np.ndarray) -> Job:
    subsets = np.array_split(np.arange(X.shape[1]), 2)
    sources = {f"half {k}": columns.tolist() for k, columns in enumerate(subsets)}
    return _make_fit_predict_factory(bagwood.FusionClassifier(sources, _build_forest(bagwood)))(
        X, y
    )


def _make_voting_job(X: Any, y: np.ndarray) -> Job:
    subsets = np.array_split(np.arange(X.shape[1]), 2)
    selectors = [
        ColumnTransformer([("own", "passthrough", columns.tolist())]) for columns in subsets
    ]
    voters = [
        (f"half {k}", make_pipeline(selector, _build_forest(sklearn.ensemble)))
        for k, selector in enumerate(selectors)
    ]
    return _make_fit_predict_factory(sklearn.ensemble.VotingClassifier(voters, voting="soft"))(X, y)


def _make_quantile_factory(library: Any) -> JobFactory:
    model = _build_ensemble(library, "RandomForestQuantileRegressor", max_features=0.3)
    return _make_fit_predict_factory(model, quantiles=[0.1, 0.5, 0.9])


CALLS = [
    _make_tree_call("DecisionTreeClassifier"),
    _make_tree_call("DecisionTreeRegressor"),
    _make_tree_call("ExtraTreeClassifier"),
    _make_tree_call("ExtraTreeRegressor"),
    _make_tree_call("ID3Classifier", "DecisionTreeClassifier", criterion="entropy"),
    _make_tree_call("C45Classifier", "DecisionTreeClassifier", criterion="entropy"),
    _make_ensemble_call("IsolationForest", "IsolationForest", "score_samples", n_estimators=100),
    _make_ensemble_call(
        "RandomTreesEmbedding", "RandomTreesEmbedding", "transform", n_estimators=100
    ),
    _make_ensemble_call("BaggingClassifier", "BaggingClassifier"),
    _make_ensemble_call(
        "BaggingRegressor (30% of the columns)", "BaggingRegressor", max_features=0.3
    ),
    _make_ensemble_call("knn (bagged)", "BaggingClassifier", estimator=KNeighborsClassifier()),
    _make_ensemble_call("logistic (bagged)", "BaggingClassifier", estimator=LogisticRegression()),
    _make_ensemble_call("oob_score", "RandomForestClassifier", oob_score=True, n_estimators=30),
    Call(
        "Quantiles (quantile-forest)",
        _make_quantile_factory(bagwood),
        _make_quantile_factory(quantile_forest),
        False,
        False,
    ),
    Call("FusionClassifier (voting)", _make_fusion_job, _make_voting_job),
    Call(
        "NoiseFilter (Boruta's fits)",
        _make_fit_predict_factory(
            bagwood.NoiseFilter(_build_forest(bagwood), alpha=0.5, n_rounds=2), "transform"
        ),
        _make_boruta_job,
    ),
    _make_fitted_model_call("apply", *[lambda model, X, _: model.apply(X)] * 2),
    _make_fitted_model_call("decision_path", *[lambda model, X, _: model.decision_path(X)] * 2),
    _make_fitted_model_call(
        "predict_members", lambda model, X, _: model.predict_members(X), _predict_members
    ),
    _make_fitted_model_call("oob_curve", inspection.oob_curve, _compute_oob_curve),
    _make_fitted_model_call(
        "oob_importance (permutation_importance)",
        inspection.oob_importance,
        _compute_permutation_importance,
    ),
    _make_fitted_model_call(
        "shap_values (shap)",
        lambda m, X, _: inspection.shap_values(m, X[:EXPLAINED_ROWS]),
        _compute_shap,
    ),
    _make_fitted_model_call(
        "explain_anomalies (shap)",
        lambda model, X, _: inspection.explain_anomalies(model, X[:EXPLAINED_ROWS]),
        _compute_shap,
        lambda library: _build_ensemble(library, "IsolationForest", n_estimators=100),
    ),
    _make_fitted_model_call(
        "proximity", lambda model, X, _: inspection.proximity(model, X), _count_shared_leaves
    ),
    Call("bias_variance", _make_bias_variance_job, _make_refit_job),
]
