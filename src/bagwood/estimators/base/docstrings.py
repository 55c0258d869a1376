"""Descriptions of parameters and attributes, shared by all estimators' docstrings."""

import inspect
import textwrap
from collections.abc import Callable

_PARAMETERS = {
    "n_estimators": (
        'int or "auto"',
        'The number of members. "auto" adds members until more could reduce the squared error '
        "by at most 0.5%, estimated from their out-of-bag variance. The result is from 50 to "
        "2,000.",
    ),
    "criterion": (
        "str",
        'The split criterion. For classification: "gini", "entropy" (information gain, also '
        'called "log_loss") or "gain_ratio" (information gain divided by the entropy of the '
        'split). For regression: "squared_error", "absolute_error" (leaves predict medians) '
        'or "poisson" (for counts).',
    ),
    "splitter": (
        '"best" or "random"',
        "Whether to evaluate every threshold of a feature, or one random threshold.",
    ),
    "max_depth": ("int or None", "The maximum number of splits between the root and a leaf."),
    "min_samples_split": (
        "int or float",
        "The minimum number of distinct rows required to split a node. A float is a fraction "
        "of all rows.",
    ),
    "min_samples_leaf": (
        "int or float",
        "The minimum number of distinct rows in a leaf. A float is a fraction of all rows.",
    ),
    "min_weight_fraction_leaf": (
        "float",
        "The minimum fraction of a tree's total weight in a leaf.",
    ),
    "max_features": (
        '"sqrt", "log2", int, float or None',
        "The number of candidate features per split: a function of the feature count, an "
        "integer, a fraction, or None for all. Features that are constant in the node are not "
        "counted.",
    ),
    "max_leaf_nodes": (
        "int or None",
        "The maximum number of leaves per tree. If set, splits are selected best-first, by gain.",
    ),
    "min_impurity_decrease": (
        "float",
        "The minimum impurity decrease of a split, multiplied by the node's fraction of the "
        "total weight.",
    ),
    "ccp_alpha": (
        "float",
        "Cost-complexity pruning: the minimum decrease in weighted impurity per additional leaf.",
    ),
    "monotonic_cst": (
        "array-like or None",
        "The monotonicity constraint of each feature: 1 for increasing, -1 for decreasing, 0 "
        "for none. Requires a single output. In binary classification, it constrains the "
        "probability of the second class.",
    ),
    "max_bins": (
        "int or None",
        "The maximum number of histogram bins. A large node bins its rows, evaluates the bin "
        "edges, then evaluates every threshold near the best edge. None evaluates every "
        "threshold.",
    ),
    "bootstrap": (
        "bool",
        "Whether each tree samples rows with replacement, or is fitted on all rows.",
    ),
    "max_samples": (
        "int, float or None",
        "The sample size of each tree; None is the number of rows. A float is a fraction of "
        "the number of rows or of the sum of `sample_weight`, whichever is larger.",
    ),
    "sampling": (
        '"uniform", "stratified", "balanced", "disjoint" or None',
        'The row sampling strategy. "stratified" preserves the class proportions. "balanced" '
        'samples equally from each class: by default, the size of the smallest. "disjoint" '
        'partitions the rows, one subset per member. None is "uniform", but as in '
        "scikit-learn a forest then requires `bootstrap` for `max_samples`.",
    ),
    "oob_score": (
        "bool or callable",
        "Whether to compute out-of-bag predictions and their score, which also calibrates "
        "prediction intervals and sets. A callable is the metric, `metric(y_true, y_pred)`, "
        "and receives classes as indices into `classes_`.",
    ),
    "class_weight": (
        'dict, list of dicts, "balanced", "balanced_subsample" or None',
        'Class weights, which apply within each tree and don\'t affect sampling. "balanced" '
        'gives the classes equal total weight in the training data, and "balanced_subsample" '
        "in each tree's sample. Multi-output takes one dict per output, and multiplies their "
        "weights.",
    ),
    "voting": (
        '"soft" or "hard"',
        "Whether to average the trees' class probabilities, or count one vote per tree.",
    ),
    "categorical_features": (
        '"auto", "from_dtype", array-like or None',
        'The categorical columns. "auto" selects text and categorical dtypes; a mask or a '
        'list of names or indices adds to the text columns; "from_dtype" selects only '
        "categorical dtypes.",
    ),
    "n_jobs": (
        "int or None",
        "The number of threads, which doesn't affect results. None uses all cores available "
        "to the process, up to OMP_NUM_THREADS; -1 uses all, and -2 all but one.",
    ),
    "random_state": (
        "int, RandomState or None",
        "The random seed. Equal seeds give bit-identical models.",
    ),
    "verbose": ("int", "If positive, show a progress bar on standard error."),
    "warm_start": (
        "bool",
        "Whether `fit` keeps the existing trees and adds more, up to `n_estimators`. The "
        "columns, categories and classes are those of the first fit.",
    ),
}

# Heading -> (required name, description). An attribute is documented for the classes that have a
# parameter or member with the required name.
_ATTRIBUTES = {
    "classes_ : ndarray of shape (n_classes,)": (
        "predict_proba",
        "The sorted class labels. For multi-output, a list of such arrays.",
    ),
    "n_classes_ : int": (
        "predict_proba",
        "The number of classes. For multi-output, an array with one count per output.",
    ),
    "oob_decision_function_ : ndarray of shape (n_samples, n_classes)": (
        "voting",
        "With `oob_score`: out-of-bag class probabilities; NaN for a row that every tree sampled.",
    ),
    "oob_score_ : float": (
        "oob_score",
        "With `oob_score`: unweighted out-of-bag accuracy or R², excluding rows with a NaN "
        "prediction or weight 0.",
    ),
    "n_estimators_ : int": ("estimators_", "The number of members."),
    "estimators_ : list of trees": ("estimators_", "The members, built on first access."),
    "estimators_samples_ : list of ndarray": (
        "estimators_samples_",
        "The row indices sampled for each member.",
    ),
    "tree_ : sklearn.tree._tree.Tree": ("tree_", "The tree in scikit-learn's format."),
    "max_features_ : int": ("splitter", "The number of candidate features per split."),
    "feature_importances_ : ndarray of shape (n_features,)": (
        "feature_importances_",
        "The normalized mean decrease in impurity.",
    ),
    "n_features_in_ : int": ("fit", "The number of columns."),
    "feature_names_in_ : ndarray of shape (n_features,)": (
        "fit",
        "The column names, if all are strings.",
    ),
    "is_categorical_ : ndarray of shape (n_features,) or None": (
        "categorical_features",
        "A mask of the categorical columns, or None if there are none.",
    ),
    "n_outputs_ : int": ("decision_path", "The number of targets."),
}
N_TREES_DOC = {"n_estimators": ("int", "The number of trees.")}
OOB_PREDICTION_DOC = {
    "oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)": (
        "With `oob_score`: out-of-bag predictions; NaN for a row that every tree sampled."
    ),
}


def _format_section(title: str, entries: dict[str, str]) -> str:
    lines = [title, "-" * len(title)]
    for heading, description in entries.items():
        lines += [heading, textwrap.indent(textwrap.fill(description, 84), "    ")]
    return "\n".join(lines)


def document_estimator[Class: type](
    parameters: dict[str, tuple[str, str]] | None = None, attributes: dict[str, str] | None = None
) -> Callable[[Class], Class]:
    """Return a decorator that appends Parameters and Attributes sections to a class docstring.

    The arguments add or override entries. `parameters` maps a name to (type, description), and
    `attributes` maps a heading to a description.
    """

    def add_sections(cls: Class) -> Class:
        signature = inspect.signature(cls).parameters
        parameter_entries = {}
        for name, parameter in signature.items():
            type_name, description = (_PARAMETERS | (parameters or {}))[name]
            parameter_entries[f"{name} : {type_name}, default={parameter.default!r}"] = description
        common_attributes = {
            heading: description
            for heading, (required_name, description) in _ATTRIBUTES.items()
            if required_name in signature or hasattr(cls, required_name)
        }
        sections = (
            _format_section("Parameters", parameter_entries),
            _format_section("Attributes", common_attributes | (attributes or {})),
        )
        cls.__doc__ = "\n\n".join((inspect.cleandoc(cls.__doc__ or ""), *sections))
        return cls

    return add_sections
