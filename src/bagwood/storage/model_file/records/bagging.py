"""The record of a bagging model's fitted state."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier

from bagwood.engine.grower.forest import MAX_CLASSES
from bagwood.engine.tree.trees import Trees
from bagwood.estimators.bagging.input_converters import TableConverter
from bagwood.estimators.bagging.state import BaggingState, MemberGroup
from bagwood.estimators.bagging.tree_members import BaggedTrees
from bagwood.estimators.base.estimator import BaseTreeModel
from bagwood.members.base.batched import BatchedMembers
from bagwood.members.base.fit_task import MemberSpec
from bagwood.members.base.fitted_members import FittedMembers
from bagwood.members.base.individual import IndividualMembers
from bagwood.members.distance.neighbors import BatchedNeighbors
from bagwood.members.distance.svm import BatchedSVMs
from bagwood.members.linear import discrete_nb, gaussian_nb, least_squares, logistic
from bagwood.members.linear.linear_members import LinearMembers
from bagwood.storage.model_file.codec.array_fields import (
    ArrayField,
    is_partition,
    make_float_field,
    make_index_field,
)
from bagwood.storage.model_file.codec.fields import (
    Field,
    IntegerField,
    ListField,
    MappingField,
    OptionalField,
    Record,
    UnionField,
    require_condition,
)
from bagwood.storage.model_file.codec.value_fields import ESTIMATOR, VALUE
from bagwood.storage.model_file.records import distance_members
from bagwood.storage.model_file.records.forests import CART_STATE, check_template
from bagwood.storage.model_file.records.samplers import CHECKSUM, ROW_SAMPLER
from bagwood.storage.model_file.records.schema import INPUT_CONVERTER, SCHEMA, check_ascending
from bagwood.storage.model_file.records.sklearn_estimators import check_member

_FITTED_ATTRIBUTE_NAMES = {
    "n_iter_",
    "solver_",
    "rank_",
    "singular_",
    "dual_gap_",
    "feature_count_",
    "class_count_",
}


def _check_member_spec(spec: MemberSpec) -> None:
    require_condition(
        len(spec) and all(map(len, spec.features or ())), "it has no members, or no columns"
    )
    require_condition(hasattr(spec.learner, "predict"), "its learner can't predict")
    require_condition(
        spec.overrides.keys() <= vars(spec.learner).keys(), "it sets an unknown parameter"
    )
    if spec.classes is not None:
        check_ascending(spec.classes, 1)


_MEMBER_SPEC = Record(
    MemberSpec,
    {
        "learner": ESTIMATOR,
        "numbers": make_index_field("members"),
        "states": make_index_field("members", below=2**31),
        "overrides": MappingField(make_float_field("members", minimum=0)),
        "features": OptionalField(ListField(make_index_field(None, below="columns"), "members")),
        "sampling": ROW_SAMPLER,
        "seeds": ArrayField(np.uint64, "members"),
        "classes": OptionalField(make_index_field(None, below=MAX_CLASSES)),
    },
    check=_check_member_spec,
    sizes=lambda spec: {"members": len(spec)},
)


def _make_members_record(members_class: type, fields: dict[str, Field], **options: Any) -> Record:
    return Record(
        members_class,
        {"recipe": _MEMBER_SPEC} | fields,
        sizes=lambda members: {"members": len(members.recipe)},
        **options,
    )


def _check_learner(members_class: type[BatchedMembers], spec: MemberSpec) -> None:
    learner = spec.learner
    is_supported = type(learner) in members_class.learners and is_classifier(learner) == (
        spec.classes is not None
    )
    require_condition(is_supported, f"these members can't be of {type(learner).__name__}")


def _make_batched_record(
    members_class: Any, fields: dict[str, Field], make: Any = None, **options: Any
) -> Record:
    """Return the record of a class of batched members, which also validates the learner's type."""

    def make_for_learner(recipe: MemberSpec, **other_fields: Any) -> BatchedMembers:
        _check_learner(members_class, recipe)
        return (make or members_class)(recipe, **other_fields)

    return _make_members_record(members_class, fields, make=make_for_learner, **options)


def _check_linear(members: LinearMembers) -> None:
    spec = members.recipe
    (n_columns, n_scores, _) = members.coefs.shape
    is_binary_margin = n_scores == 1 and members.width == 2 and spec.classes is not None
    require_condition(
        n_scores == members.width or is_binary_margin,
        "its scores don't match its classes or outputs",
    )
    for index, fitted_attributes in enumerate(members.notes):
        require_condition(
            fitted_attributes.keys() <= _FITTED_ATTRIBUTE_NAMES, "a member has an unknown attribute"
        )
        if isinstance(members, discrete_nb._BatchedDiscreteNB):
            n_member_columns = n_columns if spec.features is None else len(spec.features[index])
            shapes = {name: counts.shape for name, counts in fitted_attributes.items()}
            expected_shapes = {
                "feature_count_": (n_scores, n_member_columns),
                "class_count_": (n_scores,),
            }
            require_condition(shapes == expected_shapes, "a member's counts have the wrong shape")
        elif isinstance(members, logistic.BatchedOneVsRestLogistic):
            require_condition(
                np.shape(fitted_attributes.get("n_iter_", 0)) == (n_scores,),
                "a member lacks its steps",
            )


_WIDTH_FIELD: dict[str, Field] = {"width": IntegerField(1, MAX_CLASSES)}
_LINEAR = _WIDTH_FIELD | {
    "coefs": make_float_field("columns", "scores", "members"),
    "intercepts": make_float_field("scores", "members"),
    "notes": ListField(MappingField(VALUE), "members"),
}
_LINEAR_CLASSES = {
    "least_squares": least_squares.BatchedLinearRegression,
    "ridge": least_squares.BatchedRidge,
    "ridge_classifier": least_squares.BatchedRidgeClassifier,
    "lasso": least_squares.BatchedLasso,
    "logistic": logistic.BatchedLogisticRegression,
    "logistic_one_vs_rest": logistic.BatchedOneVsRestLogistic,
    "multinomial_bayes": discrete_nb.BatchedMultinomialNB,
    "complement_bayes": discrete_nb.BatchedComplementNB,
    "bernoulli_bayes": discrete_nb.BatchedBernoulliNB,
}
_GAUSSIAN_STATISTICS = Record(
    gaussian_nb._ClassMoments,
    {
        "class_counts": make_float_field("members", "classes"),
        "offsets": make_float_field("members", "classes", "columns"),
        "variances": make_float_field("members", "classes", "columns", minimum=0),
        "smoothing": make_float_field("members"),
    },
)
_GAUSSIAN: dict[str, Field] = {
    "centres": make_float_field("classes", "columns"),
    "moments": _GAUSSIAN_STATISTICS,
    "priors": make_float_field("members", "classes", minimum=0),
}


def _check_trees(members: BaggedTrees) -> None:
    check_template(members.recipe.learner, members.grown.trees)
    uses_all_features = members.recipe.features is None
    require_condition(
        uses_all_features and len(members.grown) == len(members.recipe),
        "its trees don't match its recipe",
    )


def _check_individual_members(members: IndividualMembers) -> None:
    if (classes := members.recipe.classes) is not None:
        has_known_classes = (
            np.isin(getattr(member, "classes_", ()), classes).all() for member in members.fitted
        )
        require_condition(all(has_known_classes), "a member has other classes")


_MEMBERS = UnionField(
    {
        "trees": _make_members_record(BaggedTrees, {"grown": CART_STATE}, check=_check_trees),
        "separate": _make_members_record(
            IndividualMembers,
            {"fitted": ListField(ESTIMATOR, "members"), "n_outputs": IntegerField(size="outputs")},
            check=_check_individual_members,
        ),
        **{
            tag: _make_batched_record(kind, _LINEAR, check=_check_linear)
            for tag, kind in _LINEAR_CLASSES.items()
        },
        "gaussian_bayes": _make_batched_record(gaussian_nb.BatchedGaussianNB, _GAUSSIAN),
        "neighbors": _make_batched_record(
            BatchedNeighbors,
            _WIDTH_FIELD | distance_members.NEIGHBOR_FIELDS,
            distance_members.make_batched_neighbors,
        ),
        "machines": _make_batched_record(
            BatchedSVMs,
            _WIDTH_FIELD | distance_members.SVM_FIELDS,
            distance_members.make_batched_svms,
        ),
    }
)


def _check_member_group(member_group: MemberGroup) -> None:
    """Check that the group's input converter produces what its members' kernels expect."""
    members = member_group.members
    converter = member_group.reader
    spec = member_group.members.recipe
    require_condition(
        (member_group.features is None) == (spec.features is None),
        "its members' columns are unknown",
    )
    require_condition(
        member_group.features is None or member_group.features.size, "its members have no columns"
    )
    columns = spec.features or [converter.get_source_columns()] * len(spec)
    if isinstance(members, BatchedNeighbors | BatchedSVMs):
        for member, n_columns in distance_members.list_group_column_counts(members):
            require_condition(n_columns == len(columns[member]), "a team's rows have other columns")
    elif isinstance(members, IndividualMembers):
        for member, member_columns in zip(members.fitted, columns, strict=True):
            check_member(member, member_columns)
    if isinstance(converter, TableConverter):
        _check_category_counts(members, converter.schema.n_levels)
    else:
        require_condition(not isinstance(members, BaggedTrees), "its trees aren't given a table")


def _check_category_counts(members: FittedMembers, n_categories: NDArray) -> None:
    """Check the trees against `n_categories`. They read the table without their own schemas."""
    trees_and_columns: list[tuple[Trees, Any]]
    if isinstance(members, BaggedTrees):
        trees_and_columns = [(members.grown.trees, None)]
    else:
        fitted: list[Any] = members.fitted if isinstance(members, IndividualMembers) else [members]
        require_condition(
            all(isinstance(member, BaseTreeModel | DummyClassifier) for member in fitted),
            "only trees take a table",
        )
        trees_and_columns = [
            (member._fitted.trees, members.recipe.get_features(index))
            for index, member in enumerate(fitted)
            if isinstance(member, BaseTreeModel)
        ]
    for trees, columns in trees_and_columns:
        expected_counts = n_categories if columns is None else n_categories[columns]
        require_condition(
            np.array_equal(trees.n_levels, expected_counts), "a tree was grown on other columns"
        )


def _check_bagging_state(state: BaggingState) -> None:
    require_condition(
        is_partition([member_group.places for member_group in state.parts], len(state)),
        "its members' places clash",
    )
    require_condition(
        not state.n_classes or state.n_outputs == 1, "a bagged classifier has one output"
    )
    for member_group in state.parts:
        members = member_group.members
        classes = member_group.members.recipe.classes
        n_classes = 0 if classes is None else len(classes)
        is_valid = bool(n_classes) == bool(state.n_classes) == (member_group.columns is not None)
        if member_group.columns is not None:
            check_ascending(member_group.columns)
            is_valid &= len(member_group.columns) == n_classes
        if isinstance(members, BaggedTrees):
            is_valid &= members.grown.trees.n_classes == n_classes
        elif isinstance(members, BatchedMembers):
            is_valid &= members.width == (n_classes or state.n_outputs)
        require_condition(is_valid, "a part's classes or outputs are not the model's")


_MEMBER_GROUP = Record(
    MemberGroup,
    {
        "reader": INPUT_CONVERTER,
        "members": _MEMBERS,
        "places": make_index_field("members"),
        "features": OptionalField(make_index_field("members", None, below="features")),
        "columns": OptionalField(make_index_field(None, below="all classes")),
        "data_print": CHECKSUM,
    },
    check=_check_member_group,
)
BAGGING_STATE = Record(
    BaggingState,
    {
        "schema": SCHEMA,
        "n_classes": IntegerField(0, MAX_CLASSES, "all classes"),
        "n_outputs": IntegerField(1, MAX_CLASSES, "outputs"),
        "parts": ListField(_MEMBER_GROUP, into=tuple, min_length=1),
    },
    check=_check_bagging_state,
    sizes=lambda state: {"features": state.schema.n_features, "outputs": state.n_outputs},
)
