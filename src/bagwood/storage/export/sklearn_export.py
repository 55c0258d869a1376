"""Export to scikit-learn estimators, by setting the attributes that their `fit` would set."""

import copy
from typing import Any

import numpy as np
import sklearn.ensemble
import sklearn.tree
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble._iforest import _average_path_length
from sklearn.tree import _utils
from sklearn.tree._tree import Tree

from bagwood.data.column import ColumnType
from bagwood.estimators.bagging.base_bagging import BaseBagging
from bagwood.estimators.base.classifier import make_class_attributes
from bagwood.estimators.tree.base_decision_tree import BaseDecisionTree
from bagwood.estimators.tree.sklearn_tree import (
    HAS_CATEGORIES,
    assemble_sklearn_tree,
    build_node_records,
    find_float64_columns_in_nodes,
    format_float64_message,
    warn_about_float64_splits,
)
from bagwood.kernels.tree.layout import FEATURE_SHIFT
from bagwood.storage.export.inputs import get_column_categories
from bagwood.storage.export.model import ExportModel, ExportTask
from bagwood.storage.export.tree import ExportTree

_MAX_CATEGORIES = 256  # The size of scikit-learn's category bitset.
_FOREST_CLASSES = sklearn.ensemble.RandomForestRegressor, sklearn.ensemble.RandomForestClassifier
# bagwood's estimators pass `isinstance` for these classes. An extra tree is also a decision tree,
# so it comes first.
_SAME_NAME_CLASSES = (
    sklearn.ensemble.ExtraTreesClassifier,
    sklearn.ensemble.ExtraTreesRegressor,
    sklearn.ensemble.IsolationForest,
    sklearn.ensemble.RandomTreesEmbedding,
    sklearn.tree.ExtraTreeClassifier,
    sklearn.tree.ExtraTreeRegressor,
    sklearn.tree.DecisionTreeClassifier,
    sklearn.tree.DecisionTreeRegressor,
)


def _create_sklearn_estimator(exported: ExportModel) -> Any:
    """Return an unfitted scikit-learn estimator with the parameters it shares with the model."""
    model = exported.model
    # Out-of-bag results and samples are not exported, and a scorer might not unpickle.
    params = model.get_params(deep=False) | {"oob_score": False, "warm_start": False}
    if isinstance(model, BaseBagging):
        params |= model.estimator_.get_params() | {"random_state": model.random_state}
        params["max_samples"] = model.max_samples if model.bootstrap else None
    forest_class = _FOREST_CLASSES[exported.task is ExportTask.CLASSIFICATION]
    estimator = next(
        (
            estimator_class
            for estimator_class in _SAME_NAME_CLASSES
            if isinstance(model, estimator_class)
        ),
        forest_class,
    )()
    params["n_estimators"] = len(exported.trees)
    params["categorical_features"] = exported.schema.is_categorical
    common_parameters = params.keys() & estimator.get_params(deep=False)
    return estimator.set_params(**{key: copy.deepcopy(params[key]) for key in common_parameters})


def _check_columns(exported: ExportModel, estimator: Any) -> None:
    schema = exported.schema
    for column, column_type in enumerate(schema.kinds):
        column_description = schema.describe_column(column)
        n_categories = schema.n_levels[column]
        if column_type in (ColumnType.DATE, ColumnType.DURATION, ColumnType.TIME):
            raise exported.make_export_error(
                f"{column_description} holds {column_type}, which scikit-learn's trees don't take. "
                "Fit on that column as numbers, or use to_onnx."
            )
        if n_categories and not hasattr(estimator, "categorical_features"):
            raise exported.make_export_error(
                f"{column_description} holds categories, which the {type(estimator).__name__} of "
                f"scikit-learn {sklearn.__version__} doesn't take. Fit on that column encoded as "
                "numbers, or use to_onnx."
            )
        if n_categories > _MAX_CATEGORIES and column in exported.split_columns:
            raise exported.make_export_error(
                f"{column_description} has {n_categories:,} categories, and scikit-learn's splits "
                f"can list only {_MAX_CATEGORIES}. Merge the rare ones, or use to_onnx."
            )


def _check_float32(exported: ExportModel) -> None:
    nodes = np.concatenate([tree.nodes for tree in exported.trees])
    features = np.concatenate([tree.features for tree in exported.trees])
    nodes["test"] = nodes["test"] % (1 << FEATURE_SHIFT) | features << FEATURE_SHIFT
    weights = np.concatenate([tree.source_tree.arrays.weights for tree in exported.trees])
    if float64_columns := find_float64_columns_in_nodes(nodes, weights):
        raise exported.make_export_error(
            format_float64_message(exported.schema.describe_column(min(float64_columns)))
        )


def _build_left_bitsets(tree: ExportTree, splits: np.ndarray) -> np.ndarray:
    """Return, for each node in `splits`, the bitset of the categories that go left."""
    category_lists = tree.build_category_lists()
    is_listed = np.zeros((len(splits), _MAX_CATEGORIES), bool)
    is_listed[
        np.arange(len(splits)).repeat(category_lists.sizes[splits]),
        category_lists.concatenate_lists(splits),
    ] = True
    goes_left = is_listed == tree.missing_right[splits, None]
    return np.packbits(goes_left, axis=1, bitorder="little").view("<u4")


def _build_sklearn_tree(exported: ExportModel, tree: ExportTree) -> Tree:
    values, row_counts = exported.compute_node_values(tree)
    records = build_node_records(tree.source_tree, tree.criterion, row_counts, for_float32=True)
    records["feature"][tree.is_split] = tree.features[tree.is_split]
    if HAS_CATEGORIES:
        splits = np.flatnonzero(tree.is_categorical)
        records["split_kind"][~tree.is_split] = _utils.SPLIT_LEAF
        records["split_kind"][splits] = _utils.SPLIT_CATEGORICAL_BITSET
        records["threshold"][splits] = -np.inf
        records["left_cat_bitset"][splits] = _build_left_bitsets(tree, splits)
    return assemble_sklearn_tree(
        tree.source_tree, records, values, exported.n_classes, exported.schema.n_levels
    )


def _set_common_attributes(
    estimator: Any, exported: ExportModel, classes: list[np.ndarray]
) -> None:
    estimator.n_features_in_ = exported.schema.n_features
    estimator.n_outputs_ = len(exported.n_classes)
    estimator.is_categorical_ = exported.schema.is_categorical
    estimator._preprocessor = estimator._categorical_encoder = estimator._categorical_counts = None
    if classes:
        vars(estimator).update(make_class_attributes(classes))


def _set_category_encoder(estimator: Any, exported: ExportModel) -> None:
    """Let `estimator` create its encoder, then set the encoder's categories and column names."""
    schema = exported.schema
    is_categorical = estimator.is_categorical_
    estimator._preprocess_X(np.zeros((1, schema.n_features)), reset=True)
    estimator._categorical_counts[is_categorical] = schema.n_levels[is_categorical]
    encoder = estimator._categorical_encoder
    preprocessor = estimator._preprocessor
    encoder.categories_ = [
        get_column_categories(schema, column) for column in np.flatnonzero(is_categorical).tolist()
    ]
    if (names := schema.names) is not None:
        preprocessor.feature_names_in_, encoder.feature_names_in_ = names, names[is_categorical]
        preprocessor.named_transformers_["numerical"].feature_names_in_ = names[~is_categorical]


def _add_members(forest: Any, exported: ExportModel) -> None:
    template = forest.estimator
    if exported.task is ExportTask.OUTLIER_DETECTION:
        template = sklearn.tree.ExtraTreeRegressor(max_features=1)
    else:
        common_parameters = {name: getattr(forest, name) for name in forest.estimator_params}
        template = clone(template).set_params(**common_parameters)
    forest.estimator_ = template
    forest.estimators_ = []
    for tree in exported.trees:
        forest.estimators_.append(member := copy.copy(template))
        _set_common_attributes(
            member,
            exported,
            [np.arange(float(len(output_classes))) for output_classes in exported.classes],
        )
        member.criterion, member.tree_ = tree.criterion, _build_sklearn_tree(exported, tree)


def _set_path_lengths(forest: Any, exported: ExportModel) -> None:
    """Set the isolation path lengths, scaled because scikit-learn assumes one sample size."""
    model = exported.model
    n_features = exported.schema.n_features
    forest.offset_, forest.max_samples_ = -exported.outlier_above, model.max_samples_
    forest._max_samples = max(int(tree.source_tree.arrays.weights[0]) for tree in exported.trees)
    forest._max_features = n_features
    forest.estimators_features_ = [np.arange(n_features)] * len(exported.trees)
    scale = _average_path_length([forest._max_samples])[0] / (exported.average_path_length or 1)
    trees = [member.tree_ for member in forest.estimators_]
    forest._decision_path_lengths = [tree.compute_node_depths() for tree in trees]
    forest._average_path_length_per_tree = [
        tree.value.ravel() * scale - (n_visited - 1)
        for tree, n_visited in zip(trees, forest._decision_path_lengths, strict=True)
    ]


def to_sklearn(model: Any) -> BaseEstimator:
    """Export a forest, a CART tree or bagged CART trees as a fitted scikit-learn estimator.

    The result accepts the same inputs, and can be unpickled without bagwood.

    Returns
    -------
    estimator
        The class of the same name. Bagged trees and a quantile forest (its mean) become a random
        forest.

    Raises
    ------
    TypeError, ValueError
        If the installed scikit-learn can't express the model.
    """
    exported = ExportModel.from_model("to_sklearn", model)
    exported.require_binary_splits()
    estimator = _create_sklearn_estimator(exported)
    classes = exported.classes
    _check_columns(exported, estimator)
    _check_float32(exported)
    split_tests = np.concatenate([tree.nodes["test"][tree.is_split] for tree in exported.trees])
    warn_about_float64_splits(split_tests, "scikit-learn")
    # scikit-learn casts the labels of every output to the dtype of the first output.
    dtype = model._decode_labels(np.zeros(len(classes), np.intp)).dtype if classes else None
    _set_common_attributes(
        estimator, exported, [output_classes.astype(dtype) for output_classes in classes]
    )
    if exported.schema.names is not None:
        estimator.feature_names_in_ = exported.schema.names
    if estimator.is_categorical_ is not None:
        _set_category_encoder(estimator, exported)
    if isinstance(model, BaseDecisionTree):
        estimator.tree_ = _build_sklearn_tree(exported, exported.trees[0])
        estimator.max_features_ = vars(model)["max_features_"]
    else:
        _add_members(estimator, exported)
    if exported.task is ExportTask.OUTLIER_DETECTION:
        _set_path_lengths(estimator, exported)
    if exported.task is ExportTask.EMBEDDING:
        estimator.one_hot_encoder_ = encoder = model.one_hot_encoder_
        estimator._n_features_out = sum(map(len, encoder.categories_))
    return estimator
