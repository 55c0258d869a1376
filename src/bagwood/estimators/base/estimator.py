"""Base classes of all estimators and of tree models: input conversion and fitted state."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted

from bagwood.data import Schema, Table, split_outputs
from bagwood.data.indexing import EncodedInput
from bagwood.engine.grower.strategy_selection import MAX_ROWS
from bagwood.engine.prediction.member_predictor import MemberPredictor, TreeMemberPredictor
from bagwood.engine.tree.trees import Trees
from bagwood.parallel.threads import count_threads, map_tasks

_OPTIONAL_FITTED_ATTRIBUTES = (
    "feature_names_in_",
    *("oob_score_", "oob_prediction_", "oob_decision_function_", "_calibration"),
)
_thread_local = threading.local()


def draw_seed(random_state: Any) -> int:
    """Return a 63-bit seed drawn from `random_state`: None, an integer or a RandomState."""
    # Reseeding a RandomState is much faster than creating one.
    if isinstance(random_state, Integral):
        if not hasattr(_thread_local, "state"):
            _thread_local.state = np.random.RandomState()
        _thread_local.state.seed(random_state)
        random_state = _thread_local.state
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))


@dataclass
class FittedState:
    """The state that `fit` produces, with a cache of values derived from it."""

    schema: Schema
    _derived: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def get_or_compute[Derived](self, key: str, compute: Callable[[], Derived]) -> Derived:
        """Return the value cached under `key`, computing it once. The cache is not pickled."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_derived": {}}


@dataclass
class TreeState(FittedState):
    trees: Trees

    def __len__(self) -> int:
        return len(self.trees)

    @property
    def n_outputs(self) -> int:
        return self.trees.n_outputs

    def concatenate(self: Any, *others: Any) -> Any:
        """Return a state with these trees followed by those of `others`.

        All the states must have `batches` and the same schema.
        """
        trees = self.trees.concatenate(*(other.trees for other in others))
        records = tuple(record for state in (self, *others) for record in state.batches)
        return replace(self, trees=trees, batches=records)


class BaseModel(BaseEstimator):
    """The base class of all estimators.

    `fit` must end with `_set_fitted_state`, so that a failed fit leaves the estimator unchanged.
    """

    _warns_of_column_vector: ClassVar[bool] = True
    _takes_infinity: ClassVar[bool] = False
    _fitted: Any

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:
        # Cached: inspecting the signature takes 10% of a small fit.
        return super()._get_param_names()

    @property
    def _n_jobs(self) -> int | None:
        return getattr(self, "n_jobs", None)

    @property
    def _votes(self) -> bool:
        """Whether the members use hard voting rather than averaging their probabilities."""
        return False

    def _split_outputs(self, y: Any) -> list[Any]:
        outputs = split_outputs(y, self._warns_of_column_vector)
        if len(outputs) > 1 and not get_tags(self).target_tags.multi_output:
            raise ValueError(
                f"y should be a 1d array, but has {len(outputs)} columns. "
                f"{type(self).__name__} supports one output, so fit one model per column."
            )
        return outputs

    def _check_outputs(self, n_outputs: int) -> None:
        if n_outputs != (expected := self._fitted.n_outputs):
            raise ValueError(f"y has {n_outputs} output(s), but had {expected} during fit.")

    def _draw_seed(self) -> int:
        return draw_seed(getattr(self, "random_state", None))

    @property
    def _starts_warm(self) -> bool:
        return getattr(self, "warm_start", False) and self.__sklearn_is_fitted__()

    def _set_fitted_state(self, state: FittedState, **attributes: Any) -> None:
        """Replace all fitted attributes in one assignment, so an interrupt can't mix two fits."""
        schema = state.schema
        attributes["n_features_in_"] = schema.n_features
        if schema.names is not None:
            attributes["feature_names_in_"] = schema.names
        kept_attributes = {
            name: value
            for name, value in vars(self).items()
            if name not in _OPTIONAL_FITTED_ATTRIBUTES
        }
        self.__dict__ = kept_attributes | attributes | {"_fitted": state}

    def _require_fitted(self) -> Any:
        if not self.__sklearn_is_fitted__():  # check_is_fitted alone would slow one-row calls.
            check_is_fitted(self)
        return self._fitted

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)


class BaseTreeModel(BaseModel):
    _fitted: TreeState

    def _learn_table(self, X: Any, weights: NDArray | None) -> tuple[Schema, Table]:
        """Convert the training `X` to a schema and a table. A warm start reuses its schema."""
        active_mask = None if weights is None else weights > 0
        if isinstance(X, EncodedInput):
            schema = X.schema
            table = X.table
        elif self._starts_warm:
            schema = self._fitted.schema
            table = self._read(X)[1]
        else:
            map_on_threads = functools.partial(map_tasks, n_threads=count_threads(self._n_jobs))
            categorical_features = getattr(self, "categorical_features", "auto")
            schema, table = Schema.learn(X, categorical_features, active_mask, map_on_threads)
        if table.n_rows > MAX_ROWS:
            raise ValueError(f"X has {table.n_rows:,} rows, and the limit is {MAX_ROWS:,}.")
        if active_mask is not None:
            table.check_length(len(active_mask))
            if not self._takes_infinity:
                # The engine checks active rows.
                table.check_finite(np.flatnonzero(~active_mask))
        return schema, table

    def _read(self, X: Any) -> tuple[Trees, Table]:
        state = self._require_fitted()
        table = (
            X.table if isinstance(X, EncodedInput) else state.schema.read(X, type(self).__name__)
        )
        return state.trees, table

    def _panel(self, X: Any, votes: bool) -> MemberPredictor:
        return TreeMemberPredictor(*self._read(X), votes, count_threads(self._n_jobs))

    def _set_fitted_state(self, state: FittedState, **attributes: Any) -> None:
        super()._set_fitted_state(state, is_categorical_=state.schema.is_categorical, **attributes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags
