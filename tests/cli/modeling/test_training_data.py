import numpy as np
import pytest

from bagwood.cli.common.messages import UserError
from bagwood.cli.modeling.training_data import build_training_data
from bagwood.cli.parsing.parsed_table import ParsedTable, find_column


def prepare_target(y, task=None):
    columns = {"x": np.ma.arange(len(y)), "y": np.ma.asarray(y)}
    return build_training_data(ParsedTable("table", columns), "y", task)


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (["a", "b"] * 5, "classification"),
        ([True, False] * 5, "classification"),
        ([0.0, 1.0] * 5, "classification"),
        ([*range(10)] * 5, "classification"),
        ([*range(11)] * 5, "regression"),
        ([0.5, 1.5] * 5, "regression"),
        ([100, 250, 310], "regression"),
    ],
)
def test_task_is_inferred_from_target(y, task):
    assert prepare_target(y).task == task


def test_explicit_task_overrides_inference():
    assert prepare_target([1, 2] * 2, "regression").y.tolist() == [1, 2, 1, 2]
    training_data = prepare_target([1.5, 0.5] * 2, "classification")
    assert (training_data.y.tolist(), training_data.labels) == ([1, 0, 1, 0], ["0.5", "1.5"])


def test_rows_with_missing_target_are_dropped_and_reported():
    training_data = prepare_target(np.ma.masked_equal([0.5, -1, 1.5, -1], -1))
    assert (training_data.X["x"].tolist(), training_data.y.tolist()) == ([0, 2], [0.5, 1.5])
    assert training_data.notes == ["Left out 2 rows with no target."]


@pytest.mark.parametrize(
    ("y", "task", "cause"),
    [
        (["a"] * 4, None, "holds only 'a'"),
        (np.ma.masked_all(4), None, "holds no values"),
        (list("abcdef"), None, "Is it an id"),
        (["a", "b"] * 2, "regression", "Regression needs numbers"),
    ],
)
def test_invalid_target_is_rejected(y, task, cause):
    with pytest.raises(UserError, match=cause):
        prepare_target(y, task)


def test_column_lookup_ignores_case_unless_ambiguous():
    names = ["Price", "Unit", "UNIT"]
    assert [find_column(names, query) for query in ("price", "UNIT")] == ["Price", "UNIT"]
    with pytest.raises(UserError, match="Did you mean 'Unit' or 'UNIT'"):
        find_column(names, "unit")
