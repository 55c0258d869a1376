import functools

import pytest

import bagwood

FORESTS = [
    kind + task for kind in ("ExtraTrees", "RandomForest") for task in ("Classifier", "Regressor")
]
TREES = [name for name in bagwood.__all__ if name.endswith(("TreeClassifier", "TreeRegressor"))]


def _make_estimator_fixture(names, suffix=""):
    @pytest.fixture(params=[name for name in names if name.endswith(suffix)])
    def make_estimator(request):
        size_parameters = {} if request.param in TREES else {"n_estimators": 25}
        return functools.partial(getattr(bagwood, request.param), random_state=0, **size_parameters)

    return make_estimator


forest = _make_estimator_fixture(FORESTS)
classifier = _make_estimator_fixture(FORESTS, "Classifier")
regressor = _make_estimator_fixture(FORESTS, "Regressor")
tree = _make_estimator_fixture(TREES)
learner = _make_estimator_fixture(FORESTS + TREES)
any_classifier = _make_estimator_fixture(FORESTS + TREES, "Classifier")
any_regressor = _make_estimator_fixture(FORESTS + TREES, "Regressor")
