"""The records of the scikit-learn estimators that the named learners consist of.

Only parameters that differ from their defaults are stored, because the set of parameters varies
between scikit-learn releases.
"""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import scipy.sparse
import sklearn.tree
from sklearn import linear_model, naive_bayes
from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import LabelBinarizer, StandardScaler
from sklearn.svm import SVC, SVR

from bagwood.data.schema import MAX_COLUMNS
from bagwood.storage.model_file.codec.array_fields import (
    MATRIX,
    ArrayField,
    Axis,
    make_float_field,
    make_index_field,
)
from bagwood.storage.model_file.codec.fields import (
    BOOLEAN,
    TEXT,
    Field,
    FloatField,
    IntegerField,
    ListField,
    OptionalField,
    Record,
    UniqueStringsField,
    require_condition,
)
from bagwood.storage.model_file.codec.value_fields import ESTIMATOR, VALUE, LabelsField
from bagwood.storage.model_file.records.estimator_record import declare_estimator

# Any other attribute is left unset if it is None.
_NULLABLE_ATTRIBUTES = ("n_iter_", "mean_", "var_", "scale_")


@functools.cache
def _get_default_parameters(estimator_class: type) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in inspect.signature(estimator_class).parameters.items()
    }


def _get_changed_parameters(learner: Any) -> dict[str, Any]:
    defaults = _get_default_parameters(learner.__class__)
    parameters = {name: getattr(learner, name) for name in defaults}
    return {
        name: parameters[name]
        for name, default in defaults.items()
        if type(parameters[name]) is not type(default) or parameters[name] != default
    }


def _create_learner(estimator_class: type, parameters: dict[str, Any]) -> Any:
    defaults = _get_default_parameters(estimator_class)
    if estimator_class is linear_model.LogisticRegression:  # scikit-learn 1.10 adds alpha = 1 / C.
        for old_name, new_name in (("C", "alpha"), ("alpha", "C")):
            if old_name in parameters and old_name not in defaults:
                value = parameters.pop(old_name)
                parameters[new_name] = 1 / value if value else math.inf
    if unknown_names := sorted(parameters.keys() - defaults):
        warnings.warn(
            f"This scikit-learn's {estimator_class.__name__} has no {unknown_names}, "
            "so new fits go without.",
            stacklevel=2,
        )
    return estimator_class(
        **{name: value for name, value in parameters.items() if name in defaults}
    )


def is_fitted(estimator: Any) -> bool:
    if hasattr(estimator, "__sklearn_is_fitted__"):
        return estimator.__sklearn_is_fitted__()
    return any(name.endswith("_") for name in vars(estimator))


def _set_attributes(learner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        if value is not None or name in _NULLABLE_ATTRIBUTES:
            setattr(learner, name, value)


def _declare_learner(
    estimator_class: type,
    attributes: dict[str, Field],
    check: Callable[[Any], object] | None = None,
    *,
    take: Callable[[Any], dict[str, Any]] = lambda learner: {},
    restore: Callable[..., None] = _set_attributes,
    supports_value: Callable[[Any], bool] | None = None,
) -> Record:
    def restore_and_check(learner: Any, **fields: Any) -> None:
        require_condition(
            supports_value is None or supports_value(learner),
            "with these parameters it can't be checked",
        )
        restore(learner, **fields)
        if check:
            check(learner)

    return declare_estimator(
        f"sklearn.{estimator_class.__name__}",
        estimator_class,
        Record(
            dict,
            attributes,
            take=lambda estimator: dict.fromkeys(attributes) | vars(estimator) | take(estimator),
        ),
        parameters_of=_get_changed_parameters,
        create=_create_learner,
        is_fitted=lambda learner: bool(attributes) and is_fitted(learner),
        restore=restore_and_check,
        supports_value=supports_value,
    )


def _make_any_float_field(*axes: Axis) -> ArrayField:
    return ArrayField(None, *axes, kinds="f")


_FEATURE_NAMES = {
    "feature_names_in_": OptionalField(
        UniqueStringsField("features", functools.partial(np.array, dtype=object))
    )
}
_INPUT: dict[str, Field] = {
    "n_features_in_": IntegerField(1, MAX_COLUMNS, "features"),
    **_FEATURE_NAMES,
}
_CLASSES: dict[str, Field] = {"classes_": LabelsField("classes")}

# Linear models

_LINEAR = _INPUT | {"coef_": _make_any_float_field(..., "features"), "intercept_": VALUE}
_SOLVER_FIELDS = {"n_iter_": VALUE, "solver_": OptionalField(TEXT)}


def _check_linear(model: Any) -> None:
    n_scores = model.coef_.size // model.n_features_in_
    intercepts = np.asarray(model.intercept_)
    is_valid = intercepts.dtype.kind == "f" and intercepts.shape in ((), (1,), (n_scores,))
    require_condition(
        is_valid and model.coef_.ndim <= 2, "its intercepts don't match its coefficients"
    )
    if is_classifier(model):
        n_classes = len(model.classes_)
        require_condition(
            n_scores == (n_classes if n_classes > 2 else 1), "its scores don't match its classes"
        )


_BINARIZER = _declare_learner(
    LabelBinarizer, _CLASSES | {"y_type_": TEXT, "sparse_input_": BOOLEAN}
)
_LINEAR_CLASSES: dict[type, dict[str, Any]] = {
    linear_model.LinearRegression: {"rank_": VALUE, "singular_": VALUE},
    linear_model.Ridge: _SOLVER_FIELDS,
    linear_model.Lasso: {"n_iter_": VALUE, "dual_gap_": VALUE},
    linear_model.ElasticNet: {"n_iter_": VALUE, "dual_gap_": VALUE},
    linear_model.RidgeClassifier: _SOLVER_FIELDS | _CLASSES | {"_label_binarizer": _BINARIZER},
    linear_model.LogisticRegression: _SOLVER_FIELDS | _CLASSES,
}
for _estimator_class, _extra_fields in _LINEAR_CLASSES.items():
    _declare_learner(_estimator_class, _LINEAR | _extra_fields, _check_linear)

# Naive Bayes

_PER_CLASS = _make_any_float_field("classes")
_PER_CLASS_AND_FEATURE = _make_any_float_field("classes", "features")
_BAYES = _INPUT | _CLASSES | {"class_count_": _PER_CLASS}
_COUNTS = {
    "class_log_prior_": _PER_CLASS,
    "feature_count_": _PER_CLASS_AND_FEATURE,
    "feature_log_prob_": _PER_CLASS_AND_FEATURE,
}
_declare_learner(
    naive_bayes.GaussianNB,
    _BAYES
    | {
        "class_prior_": _PER_CLASS,
        "theta_": _PER_CLASS_AND_FEATURE,
        "var_": _PER_CLASS_AND_FEATURE,
        "epsilon_": FloatField(),
    },
)
_declare_learner(naive_bayes.MultinomialNB, _BAYES | _COUNTS)
_declare_learner(naive_bayes.BernoulliNB, _BAYES | _COUNTS)
_declare_learner(
    naive_bayes.ComplementNB, _BAYES | _COUNTS | {"feature_all_": _make_any_float_field("features")}
)

# k-NN estimators are refitted on load, which only builds their index.


def _restore_neighbors(model: Any, rows: Any, y: Any, **names: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # The original fit already issued them.
        model.fit(rows, y)
    require_condition(
        names["feature_names_in_"] is None or len(names["feature_names_in_"]) == rows.shape[1],
        "its names don't match its columns",
    )
    _set_attributes(model, **names)


for _estimator_class in (KNeighborsClassifier, KNeighborsRegressor):
    _declare_learner(
        _estimator_class,
        {"rows": MATRIX, "y": VALUE, **_FEATURE_NAMES},
        take=lambda model: {
            "rows": model._fit_X,
            "y": model.classes_[model._y] if is_classifier(model) else model._y,
        },
        restore=_restore_neighbors,
        supports_value=lambda model: not getattr(model, "outputs_2d_", False),
    )

# Support vector machines. libsvm does not check any of these lengths.


def is_storable_svm(svm: Any) -> bool:
    """Return whether `svm` has a built-in kernel and no probability estimates."""
    has_probabilities = getattr(svm, "probability", False) not in (False, "deprecated")
    return svm.kernel in ("rbf", "linear", "poly", "sigmoid") and not has_probabilities


def _restore_svm(
    svm: Any, duals: Any, intercepts: Any, n_support: Any, n_steps: Any, **other_fields: Any
) -> None:
    _set_attributes(svm, _gamma=other_fields.pop("gamma"), **other_fields)
    vectors = svm.support_vectors_
    n_vectors = len(svm.support_)
    is_classification = is_classifier(svm)
    is_sparse = scipy.sparse.issparse(vectors)
    n_classes = len(svm.classes_) if is_classification else 2
    require_condition(
        vectors.shape == (n_vectors, svm.n_features_in_) and vectors.dtype == np.float64,
        "its support vectors have the wrong shape",
    )
    require_condition(
        len(n_support) == n_classes > 1
        and len(intercepts) == math.comb(n_classes, 2)
        and duals.shape == (n_classes - 1, n_vectors)
        and n_support[: n_classes if is_classification else 1].sum() == n_vectors,
        "its coefficients don't match its classes and vectors",
    )
    require_condition(svm.shape_fit_[1:] == vectors.shape[1:], "it was fitted on other columns")
    if is_sparse:  # The sparse dual coefficients must store explicit zeros.
        csr_indices = np.tile(np.arange(n_vectors), len(duals)), np.arange(n_classes) * n_vectors
        duals = type(vectors)((duals.ravel(), *csr_indices), duals.shape)
    else:
        svm.support_vectors_ = np.ascontiguousarray(vectors)
    sign = -1 if is_classification and n_classes == 2 else 1
    vars(svm).update(
        _dual_coef_=duals,
        dual_coef_=sign * duals,
        _intercept_=intercepts,
        intercept_=sign * intercepts,
        _n_support=n_support,
        _num_iter=n_steps,
        n_iter_=n_steps if is_classification else n_steps.item(),
        _sparse=is_sparse,
        _effective_probability=False,
        _probA=np.empty(0),
        _probB=np.empty(0),
    )


def _get_svm_fields(svm: Any) -> dict[str, Any]:
    duals = svm._dual_coef_
    return {
        "duals": duals.toarray() if scipy.sparse.issparse(duals) else duals,
        "intercepts": svm._intercept_,
        "n_support": svm._n_support,
        "n_steps": svm._num_iter,
        "gamma": svm._gamma,
    }


_SVM_FIELDS = _INPUT | {
    "support_": make_index_field("vectors", dtype=np.int32),
    "support_vectors_": MATRIX,
    "duals": make_float_field(None, "vectors"),
    "intercepts": make_float_field("pairs"),
    "n_support": make_index_field(None, dtype=np.int32),
    "n_steps": make_index_field("pairs", dtype=np.int32),
    "gamma": FloatField(0),
    "shape_fit_": ListField(IntegerField(), into=tuple),
    "fit_status_": IntegerField(),
}
for _estimator_class, _extra_fields in {
    SVR: {},
    SVC: _CLASSES | {"class_weight_": make_float_field("classes")},
}.items():
    _declare_learner(
        _estimator_class,
        _SVM_FIELDS | _extra_fields,
        take=_get_svm_fields,
        restore=_restore_svm,
        supports_value=is_storable_svm,
    )

# Meta-estimators and placeholders


def check_fitted(*estimators: Any) -> None:
    require_condition(all(map(is_fitted, estimators)), "it holds an estimator that isn't fitted")


def check_member(member: Any, columns: Sized | None) -> None:
    """Check that `member` can predict on `columns`. Objects from skops need only `predict`."""
    require_condition(hasattr(member, "predict"), "a member can't predict")
    if type(member) in ESTIMATOR.classes:
        check_fitted(member)
        if columns is not None and type(member) is not DummyClassifier:
            n_member_features = getattr(member, "n_features_in_", len(columns))
            require_condition(n_member_features == len(columns), "a member takes other columns")


def _check_one_vs_rest(model: Any) -> None:
    check_fitted(model.label_binarizer_, *model.estimators_)
    n_classes = len(model.classes_)
    require_condition(
        len(model.estimators_) == (n_classes if n_classes > 2 else 1), "it lacks a class's model"
    )


def _check_scaler(scaler: Any) -> None:
    require_condition(scaler.mean_ is not None or not scaler.with_mean, "it has no means")
    require_condition(scaler.scale_ is not None or not scaler.with_std, "it has no scales")


SCALER = _declare_learner(
    StandardScaler,
    _INPUT
    | dict.fromkeys(("mean_", "var_", "scale_"), OptionalField(_make_any_float_field("features")))
    | {"n_samples_seen_": VALUE},
    _check_scaler,
)
_WRAPPER_INPUT = {"n_features_in_": OptionalField(_INPUT["n_features_in_"]), **_FEATURE_NAMES}
_declare_learner(
    OneVsRestClassifier,
    _WRAPPER_INPUT
    | _CLASSES
    | {"label_binarizer_": _BINARIZER, "estimators_": ListField(ESTIMATOR)},
    _check_one_vs_rest,
)
_declare_learner(
    MultiOutputRegressor,
    _WRAPPER_INPUT | {"estimators_": ListField(ESTIMATOR, min_length=1)},
    lambda model: check_fitted(*model.estimators_),
)
_declare_learner(
    TransformedTargetRegressor,
    {
        "_training_dim": IntegerField(1, 2),
        "transformer_": ESTIMATOR,
        "regressor_": ESTIMATOR,
        **_FEATURE_NAMES,
    },
    lambda model: check_fitted(model.regressor_),
)
_declare_learner(
    DummyClassifier,
    _WRAPPER_INPUT
    | _CLASSES
    | {"n_classes_": IntegerField(size="classes"), "class_prior_": _PER_CLASS},
    restore=lambda model, **attributes: _set_attributes(
        model, _strategy=model.strategy, sparse_output_=False, n_outputs_=1, **attributes
    ),
    supports_value=lambda model: getattr(model, "n_outputs_", 1) == 1,
)


def _check_pipeline(pipeline: Pipeline) -> None:
    require_condition(pipeline.memory is None, "a pipeline's cache would load pickles")
    pipeline._validate_steps()


# A pipeline's steps are stored as parameters, whether or not they are fitted.
_declare_learner(
    Pipeline, {}, supports_value=lambda pipeline: pipeline.memory is None
).check = _check_pipeline

# Bagging grows bagwood trees in place of these, and stores only the user's unfitted estimator.
for _name in ("DecisionTree", "ExtraTree"):
    for _task in ("Classifier", "Regressor"):
        _declare_learner(
            getattr(sklearn.tree, _name + _task),
            {},
            supports_value=lambda tree: not is_fitted(tree),
        )
