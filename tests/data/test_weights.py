import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.class_weight import compute_class_weight

from bagwood.data import read_class_weights, read_classes, read_weights


@pytest.mark.parametrize(
    "given", [2, 2.0, [2, 2], np.uint8([2, 2]), pd.array([2, 2]), pl.Series([2, 2])]
)
def test_weights_convert_to_float64(given):
    assert_array_equal(read_weights(given, 2), np.array([2.0, 2.0]), strict=True)


def test_none_weights_return_none():
    assert read_weights(None, 2) is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, -1], r"a negative value \(first at row 1\)"),
        ([1, None], r"NaN \(first at row 1\)"),
        (np.inf, r"infinity \(first at row 0\)"),
        ([0, 0], "weights must contain at least one non-zero"),
        ([1e308, 1e308], "sum of sample_weight is too large"),
        ([1, 2, 3], r"shape == \(3,\), expected \(2,\)"),
        (np.ones((2, 2)), r"shape == \(2, 2\), expected \(2,\)"),
        ("balanced", "must hold numbers"),
    ],
)
def test_invalid_weights_raise(given, message):
    with pytest.raises(ValueError, match=message):
        read_weights(given, 2)


@pytest.mark.parametrize("class_weight", ["balanced", {}, {0: 2}, {0: 1, 1: 0, 2: 3, 9: 4}])
def test_class_weights_match_scikit_learn(class_weight):
    rng = np.random.default_rng(0)
    y, weights = rng.integers(3, size=50), rng.uniform(size=50)
    classes, labels = read_classes(y)
    expected = compute_class_weight(class_weight, classes=classes, y=y, sample_weight=weights)
    assert_allclose(read_class_weights(class_weight, classes, labels, weights), expected)


def test_class_weight_matches_numeric_string_labels():
    assert read_class_weights({"2": 5}, *read_classes(["1", "2"]), None).tolist() == [1, 5]


def test_balanced_class_weight_excludes_zero_weight_class():
    weights = read_class_weights("balanced", *read_classes([0, 1, 2]), np.array([1.0, 0, 4]))
    assert weights.tolist() == [2.5, 0, 0.625]


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ({0: -1}, "gives class 0 the weight -1"),
        ({0: np.nan}, "gives class 0 the weight nan"),
        ({0: np.inf}, "gives class 0 the weight inf"),
        ({0: 1, "1": 2}, r"The classes, \[1\], are not in class_weight"),
        ("even", "must be a dict or 'balanced'"),
    ],
)
def test_invalid_class_weights_raise(class_weight, message):
    with pytest.raises(ValueError, match=message):
        read_class_weights(class_weight, *read_classes([0, 1]), None)
