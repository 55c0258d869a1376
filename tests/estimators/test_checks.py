"""Run scikit-learn's estimator checks on every exported estimator."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import bagwood


def make_small_estimator(name):
    estimator = getattr(bagwood, name)()
    if name == "NoiseFilter":
        return estimator.set_params(n_rounds=2, alpha=0.9)
    return estimator.set_params(n_estimators=8) if hasattr(estimator, "n_estimators") else estimator


def get_expected_failures(estimator):
    """Return the checks that also fail for scikit-learn's equivalent of `estimator`."""
    always_samples = type(estimator).__name__.startswith(("Isolation", "Fusion", "NoiseFilter"))
    if not (always_samples or getattr(estimator, "bootstrap", False)):
        return {}
    reason = "A weight equals repeating a row only in distribution."
    return {
        f"check_sample_weight_equivalence_on_{layout}_data": reason
        for layout in ("dense", "sparse")
    }


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [make_small_estimator(name) for name in bagwood.__all__ if name[0].isupper()],
    expected_failed_checks=get_expected_failures,
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)
