"""Call the public API with random parameters and input kinds, and report the kernels it loads.

`python specialization_sweep.py SEED` prints JSON. It needs a process of its own,
because a kernel stays loaded.
"""

import itertools
import json
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse

import bagwood
from bagwood import inspection
from bagwood.compile_status import get_compile_seconds
from bagwood.kernels.jit.dispatcher import UndeclaredSignatureWarning
from bagwood.kernels.specializations import list_specializations

ROW_COUNT = 150
NUMERIC_KINDS = ["float64", "float32", "uint8", "int64", "bool", "fortran", "read_only"]
CRITERIA = {
    "Classifier": ["gini", "entropy"],
    "Regressor": ["squared_error", "poisson", "absolute_error"],
}
LEARNERS = {
    "Classifier": [None, "id3", "c4.5", "ridge", "logistic", "svm", "knn", "naive_bayes"],
    "Regressor": [None, "linear", "lasso", "svm", "knn"],
}
OPTIONAL_PARAMETERS = {
    "max_depth": [3],
    "max_leaf_nodes": [6],
    "min_samples_leaf": [3],
    "min_weight_fraction_leaf": [0.02],
    "min_impurity_decrease": [1e-3],
    "ccp_alpha": [1e-3],
    "max_features": [1, 0.6, 1.0],
    "max_bins": [None, 4, 1000],
    "sampling": ["uniform", "disjoint"],
    "class_weight": ["balanced"],
    "voting": ["hard"],
}


def make_table(rng, kind, row_count=ROW_COUNT):
    values = rng.normal(size=(row_count, rng.choice([3, 20, 80])))
    match kind:
        case "uint8" | "int64":
            return (abs(values) * 30).astype(kind)
        case "bool":
            return values > 0
        case "fortran":
            return np.asfortranarray(values)
        case "read_only":
            values.flags.writeable = False
            return values
        case "mixed":
            columns = {f"x{index}": column for index, column in enumerate(values.T)}
            columns["x0"] = np.where(values[:, 0] > 1, np.nan, values[:, 0])
            return columns | {"text": rng.integers(12, size=row_count).astype(str)}
        case "sparse":
            return scipy.sparse.csr_array(values * (values > 1))
    return values.astype(kind)


def make_target(rng, task, output_count=1):
    shape = ROW_COUNT if output_count == 1 else (ROW_COUNT, output_count)
    y = rng.integers(rng.choice([2, 3]), size=shape) if task == "Classifier" else rng.random(shape)
    y.flags.writeable = bool(rng.integers(2))
    return y


def make_model(rng, name, **parameters):
    model = getattr(bagwood, name)(**parameters)
    known = set(model.get_params(deep=False))
    chosen = {
        key: values[rng.integers(len(values))]
        for key, values in OPTIONAL_PARAMETERS.items()
        if rng.random() < 0.2 and not (key == "max_depth" and name == "IsolationForest")
    }
    chosen |= {"n_estimators": 12, "random_state": 0}
    if "Bagging" in name or "RandomForest" in name:
        chosen["oob_score"] = True
    return model.set_params(**{key: chosen[key] for key in chosen.keys() & known - {*parameters}})


def call_methods(model, X):
    methods = "predict", "predict_proba", "transform", "apply", "decision_path", "predict_members"
    for method in methods:
        if hasattr(model, method):
            getattr(model, method)(X)
    for attribute in ("feature_importances_", "estimators_samples_", "tree_"):
        getattr(model, attribute, None)


def exercise_model(rng, model, X, y):
    """Fit `model`, and call its methods before and after saving it."""
    weights = rng.random(ROW_COUNT) + 0.1 if rng.random() < 0.3 else None
    model.fit(X, y, **({} if weights is None else {"sample_weight": weights}))
    call_methods(model, X)
    if getattr(model, "oob_score", False) and y.ndim == 1:
        inspection.oob_importance(model, X, y, max_samples=20, sample_weight=weights)
        inspection.oob_curve(model, X, y, sample_weight=weights)
    with tempfile.TemporaryDirectory() as directory:
        bagwood.save(model, Path(directory, "model"))
        call_methods(bagwood.load(Path(directory, "model")), X)
    # Out-of-band buffers give read-only arrays, as joblib's memory maps and Dask do.
    buffers = []
    content = pickle.dumps(model, 5, buffer_callback=buffers.append)
    call_methods(pickle.loads(content, buffers=[bytes(buffer.raw()) for buffer in buffers]), X)


def sweep_tree_growers(rng, is_common):
    for task, criteria in CRITERIA.items():
        families = ["RandomForest", "ExtraTrees", "DecisionTree", "ExtraTree"]
        storage_kinds = ["numeric", "mixed", "sparse"]
        for family, criterion, storage, output_count in itertools.product(
            families, criteria, storage_kinds, (1, 2)
        ):
            if is_common != (criterion != "absolute_error" and storage != "sparse"):
                continue
            X = make_table(rng, rng.choice(NUMERIC_KINDS) if storage == "numeric" else storage)
            y = make_target(rng, task, output_count)
            model = make_model(rng, family + task, criterion=criterion)
            if output_count > 1 and family == "RandomForest":
                model.set_params(oob_score=bool(y.max() <= 1))  # Not for multiclass outputs.
            is_constrainable = output_count == 1 and storage != "mixed" and y.max() <= 1
            if is_constrainable and not isinstance(X, dict) and rng.random() < 0.3:
                model.set_params(monotonic_cst=rng.integers(-1, 2, X.shape[1]))
            exercise_model(rng, model, X, y)


def sweep_other_estimators(rng, kinds):
    for kind in kinds:
        X = make_table(rng, kind)
        labels = make_target(rng, "Classifier")
        values = make_target(rng, "Regressor")
        for name in ("RandomTreesEmbedding", "IsolationForest", "RandomForestQuantileRegressor"):
            exercise_model(rng, make_model(rng, name), X, values)
        inspection.explain_anomalies(bagwood.IsolationForest().fit(X), X)
        forest = bagwood.RandomForestClassifier(20, oob_score=True).fit(X, labels)
        inspection.shap_values(forest, X)
        inspection.proximity(forest, X)
        forest.predict_set(X)
        bagwood.ExtraTreesRegressor(20, oob_score=True).fit(X, values).predict_interval(X)
        inspection.bias_variance(bagwood.DecisionTreeRegressor(), X, values, n_rounds=2)
        bagwood.NoiseFilter(n_rounds=3).fit(X, labels)
        sources = {"first": X, "second": make_table(rng, kind)}
        bagwood.FusionClassifier().fit(sources, labels).predict(sources)
        bagwood.FusionRegressor().fit(sources, values).predict(sources)
        if kind != "sparse":
            for name in ("ID3Classifier", "C45Classifier"):
                exercise_model(rng, make_model(rng, name), X, labels)


def sweep_bagging(rng, kinds):
    for task, learners in LEARNERS.items():
        for learner in learners:
            if learner in ("id3", "c4.5") and kinds == ["sparse"]:
                continue
            for kind in rng.permutation(kinds)[:2]:
                model = make_model(rng, f"Bagging{task}", estimator=learner, n_jobs=1)
                exercise_model(rng, model, make_table(rng, kind), make_target(rng, task))


def run_sweep(rng, is_common):
    """Make the calls that need only common kernels, or else the other calls."""
    kinds = [*NUMERIC_KINDS, "mixed"] if is_common else ["sparse"]
    sweep_tree_growers(rng, is_common)
    sweep_other_estimators(rng, kinds)
    sweep_bagging(rng, kinds)

    declared = set(list_specializations(is_common))
    kernels = {entry.kernel for entry in list_specializations()}
    loaded = {
        (kernel, signature) for kernel in kernels for signature in kernel.list_loaded_signatures()
    }
    return {
        "undeclared": sorted(kernel.__name__ for kernel, _ in loaded - declared),
        "unreached": sorted(kernel.__name__ for kernel, _ in declared - loaded),
        "compile_seconds": get_compile_seconds(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Small ensembles leave some rows without an OOB prediction.
    warnings.simplefilter("error", UndeclaredSignatureWarning)
    rng = np.random.default_rng(int(sys.argv[1]))
    print(json.dumps({"common": run_sweep(rng, True), "all": run_sweep(rng, False)}))
