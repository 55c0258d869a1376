"""Option groups that commands share, for models, predictions, clusters and reading tables.

The class docstrings are the text of `--help`.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.validators import Number

Task = Literal["classification", "regression"]
Forest = Literal["random-forest", "extra-trees", "quantile-forest"]
Learner = Literal[
    "cart", "id3", "c4.5", "linear", "ridge", "lasso", "logistic", "softmax",
    "svm", "knn", "naive_bayes",
]  # fmt: skip
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Count = Annotated[int, Parameter(validator=Number(gte=1))]


def _check_trees(_: type, trees: int | str) -> None:
    if isinstance(trees, int) and trees < 1:
        raise ValueError("Must be at least 1.")


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class TreeOptions:
    """Ensemble parameters.

    Parameters
    ----------
    trees
        The number of trees or other members. With a target, auto adds them until the
        out-of-bag error converges.
    seed
        The random seed. The same seed gives the same model.
    jobs
        The number of threads. Default: all cores.
    set
        Any other parameter of the Python class, as in max_depth=8. May be repeated.
    """

    trees: Annotated[
        int | Literal["auto"], Parameter(validator=_check_trees, show_choices=False)
    ] = 100
    seed: Annotated[int, Parameter(validator=Number(gte=0, lt=2**32))] = 0
    jobs: Annotated[int | None, Parameter(validator=Number(gte=1))] = None
    set: Repeatable = ()


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelOptions(TreeOptions):
    """Which model to fit to a target.

    Parameters
    ----------
    model
        A forest type, or a base learner for bagging.
    task
        The task type. Default: inferred from the target.
    groups
        A column of group ids, such as patients. A group's rows are out of bag together.
    """

    model: Annotated[Forest | Learner, Parameter(alias="--learner")] = "random-forest"
    task: Task | None = None
    groups: str | None = None


@Parameter(name="*", group="Predictions")
@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    """Additional output columns for each prediction.

    Parameters
    ----------
    probabilities
        Add a probability column for each class.
    intervals
        Add prediction intervals or, for classification, prediction sets.
    coverage
        The probability that an interval or set contains the true value. Default: 0.9.
        Implies --intervals.
    quantile
        A quantile from 0 to 1, of a quantile forest. May be repeated.
    """

    probabilities: Annotated[Flag, Parameter(alias="--proba")] = False
    intervals: Flag = False
    coverage: Annotated[float | None, Parameter(validator=Number(gt=0, lt=1))] = None
    quantile: Annotated[tuple[float, ...], Parameter(negative=(), show_default=False)] = ()


@Parameter(name="*", group="Cluster")
@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """Dask cluster options. A directory or a glob of files always uses a cluster.

    Parameters
    ----------
    scheduler
        The address of a running scheduler, whose workers see the files at the same paths.
    workers
        The number of worker processes to start on this machine.
    memory_limit
        The memory limit of each local worker, as in 4GB.
    """

    scheduler: str | None = None
    workers: Annotated[int | None, Parameter(validator=Number(gte=1))] = None
    memory_limit: str | None = None


Repeatable = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]


@Parameter(name="*", group="Reading")
@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a table file.

    Parameters
    ----------
    drop
        A column to exclude. May be repeated.
    categorical
        A column to read as categorical, without parsing its values. May be repeated.
    missing
        A missing-value marker, such as -999. May be repeated.
    sheet
        The name or number of the sheet in a workbook.
    encoding
        The encoding of a text file, such as cp1252 or utf-16.
    skip
        The number of lines above the table.
    header
        Whether the first row names the columns.
    decimal
        The decimal mark, if the file is ambiguous.
    dates
        The day and month order in a date such as 01/02/2024, if the file is ambiguous.
    """

    drop: Repeatable = ()
    categorical: Repeatable = ()
    missing: Repeatable = ()
    sheet: str | None = None
    encoding: str = "utf-8"
    skip: Annotated[int | None, Parameter(validator=Number(gte=0, lt=2**63))] = None
    header: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
