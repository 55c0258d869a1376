"""Totally random trees, whose one-hot encoded leaves are a sparse embedding of the rows."""

from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import sklearn.ensemble
from numpy.random import RandomState
from numpy.typing import ArrayLike, NDArray
from sklearn.base import TransformerMixin
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import Tags
from sklearn.utils._sparse import _align_api_if_sparse
from sklearn.utils.validation import _check_feature_names_in

from bagwood.data import Table, read_unsupervised_weights
from bagwood.engine.prediction.predict import gather_leaf_entries
from bagwood.estimators.base.docstrings import N_TREES_DOC, document_estimator
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.estimators.base.parameters import EMBEDDING_CONSTRAINTS
from bagwood.estimators.forest.base_forest import BaseForest
from bagwood.estimators.tree.decision_tree import ExtraTreeRegressor


@sklearn.ensemble.RandomTreesEmbedding.register
@document_estimator(
    parameters=N_TREES_DOC
    | {"sparse_output": ("bool", "Whether `transform` returns a sparse matrix or an array.")},
    attributes={
        "one_hot_encoder_ : OneHotEncoder": ("Converts the result of `apply` to the embedding.")
    },
)
class RandomTreesEmbedding(TransformerMixin, BaseForest):
    """Embed each row as the one-hot encoding of its leaves in totally random trees.

    Each split uses a random feature and a random threshold between the node's minimum and maximum.
    Nearby rows share many leaves, so a linear model on the embedding can fit nonlinear boundaries.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = EMBEDDING_CONSTRAINTS
    _member_class = ExtraTreeRegressor
    _random_splits = True
    # As in scikit-learn, the targets are random noise. With one candidate per node, they don't
    # affect the choice of split.
    criterion = "squared_error"
    max_features = 1
    bootstrap = False

    sparse_output: bool

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_depth: int | None = 5,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        sparse_output: bool = True,
        categorical_features: Any = "auto",
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self._store_parameters(locals())

    def _fit(self, X: Any, sample_weight: ArrayLike | None) -> Table:
        self._validate_params()
        n_kept = self._count_kept_members()
        weights = read_unsupervised_weights(sample_weight)
        schema, table = self._learn_table(X, weights)
        seed = self._draw_seed()
        noise = np.zeros(table.n_rows)
        active_rows = np.ones(table.n_rows, bool) if weights is None else weights > 0
        noise[active_rows] = np.random.default_rng([seed, 1]).random(np.count_nonzero(active_rows))
        fit_inputs = self._build_fit_inputs(schema, table, FitTargets(noise, weights))
        state = self._extend_forest(
            fit_inputs, seed, self._fitted if n_kept else None, self.n_estimators
        )
        self._set_fitted_state(state, **fit_inputs.fitted_attributes)
        return table

    def fit(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the trees. `y` is ignored, and rows with `sample_weight` 0 are excluded."""
        self._fit(X, sample_weight)
        return self

    def fit_transform(
        self, X: Any, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Any:
        """Fit on `X`, and return the embedding of `X`."""
        return self._encode(self._fit(X, sample_weight))

    def transform(self, X: Any) -> Any:
        """Return the one-hot encoding of the leaf that each row reaches in each tree.

        Returns
        -------
        sparse matrix or ndarray of shape (n_samples, n_leaves)
        """
        return self._encode(self._read(X)[1])

    def _list_leaves(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the node index and the tree index of each output column."""
        trees = self._require_fitted().trees
        leaves = np.flatnonzero(trees.arrays.nodes["child"] == 0)
        tree_indices = np.searchsorted(trees.node_starts, leaves, side="right") - 1
        return leaves[np.lexsort((trees.node_ids[leaves], tree_indices))], tree_indices

    def _encode(self, table: Table) -> Any:
        trees = self._fitted.trees
        n_nonzeros = table.n_rows * len(trees)
        n_nodes = len(trees.arrays.nodes)
        dtype = np.int32 if max(n_nonzeros, n_nodes) < 2**31 else np.int64

        def map_nodes_to_columns() -> NDArray[np.intp]:
            leaves = self._list_leaves()[0]
            columns = np.zeros(n_nodes, np.intp)
            columns[leaves] = np.arange(len(leaves))
            return columns

        column_by_node = self._fitted.get_or_compute("columns", map_nodes_to_columns)
        columns = gather_leaf_entries(trees, table, column_by_node, dtype, self.n_jobs).ravel()
        csr_arrays = (
            np.ones(n_nonzeros),
            columns,
            np.arange(0, n_nonzeros + 1, len(trees)).astype(dtype),
        )
        embedding = scipy.sparse.csr_matrix(csr_arrays, (table.n_rows, (n_nodes + len(trees)) // 2))
        return _align_api_if_sparse(embedding) if self.sparse_output else embedding.toarray()

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the names `randomtreesembedding_<tree>_<leaf>`, with leaf ids as in `apply`."""
        leaves, tree_indices = self._list_leaves()
        _check_feature_names_in(self, input_features, generate_names=False)
        pairs = zip(
            tree_indices.tolist(), self._fitted.trees.node_ids[leaves].tolist(), strict=True
        )
        return np.array([f"randomtreesembedding_{tree}_{leaf}" for tree, leaf in pairs], object)

    @property
    def one_hot_encoder_(self) -> OneHotEncoder:
        """An encoder that turns the result of `apply` into that of `transform`."""
        leaves, tree_indices = self._list_leaves()
        leaf_ids_by_tree = np.split(
            self._fitted.trees.node_ids[leaves], np.flatnonzero(np.diff(tree_indices)) + 1
        )
        encoder = OneHotEncoder(categories=leaf_ids_by_tree, sparse_output=self.sparse_output)
        return encoder.fit([[leaf_ids[0] for leaf_ids in leaf_ids_by_tree]])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags
