"""Bagged decision trees, grown together on the forest engine."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import sklearn.tree
from numpy.typing import NDArray

from bagwood.data.indexing import EncodedInput
from bagwood.engine.grower.forest import grow_forest
from bagwood.engine.prediction.member_predictor import TreeMemberPredictor
from bagwood.engine.prediction.predict import NO_EXCLUSIONS
from bagwood.engine.sampling.in_bag_mask import count_oob_members
from bagwood.engine.sampling.seeds import Seeds
from bagwood.estimators.base.estimator import draw_seed
from bagwood.estimators.tree import decision_tree
from bagwood.estimators.tree.base_cart import CARTState
from bagwood.estimators.tree.base_decision_tree import (
    BaseDecisionTree,
    TreeMemberSpec,
    make_member_trees,
)
from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.members.base.fitted_members import FittedMembers, PredictionRequest

_TREE_CLASS_NAMES = [
    f"{kind}Tree{task}" for kind in ("Decision", "Extra") for task in ("Classifier", "Regressor")
]
_BAGWOOD_TREE_CLASSES = {
    getattr(module, name): getattr(decision_tree, name)
    for name in _TREE_CLASS_NAMES
    for module in (sklearn.tree._classes, decision_tree)
}


def to_bagwood_tree(spec: MemberSpec) -> BaseDecisionTree | None:
    """Return a bagwood tree equivalent to `spec.learner`, or None if there is none."""
    learner = spec.learner
    if type(learner) not in _BAGWOOD_TREE_CLASSES or not isinstance(learner.criterion, str):
        return None
    # For these parameters, scikit-learn's trees and the engine count all rows, but bagwood's single
    # tree counts only the sampled rows.
    limits = learner.min_samples_leaf, learner.min_samples_split
    depends_on_row_count = getattr(learner, "class_weight", None) == "balanced" or not all(
        isinstance(limit, Integral) for limit in limits
    )
    if depends_on_row_count and (
        isinstance(learner, BaseDecisionTree) or spec.features is not None
    ):
        return None
    return _BAGWOOD_TREE_CLASSES[type(learner)](**learner.get_params())


@dataclass
class BaggedTrees(FittedMembers):
    recipe: MemberSpec
    grown: CARTState

    @classmethod
    def fit(cls, task: FitTask, weights: NDArray | None) -> BaggedTrees | None:
        """Grow the trees, or return None if the forest engine doesn't support `task`.

        `task.X` is an encoded table with all rows, including those whose `weights` are 0.
        """
        spec = task.recipe
        tree = task.recipe.learner
        if spec.features is not None or bool(task.n_classes) != hasattr(tree, "predict_proba"):
            return None
        fit_targets = tree._validate_targets(task.y, weights)
        if fit_targets.class_weight is not None and not fit_targets.class_weight.all():
            return None
        fit_inputs = tree._build_fit_inputs(task.X.schema, task.X.table, fit_targets)
        parameters = tree._adjust_tree_parameters(fit_inputs)
        # Each tree equals a single tree with the member's `random_state`.
        member_seeds = [
            Seeds.from_seed(draw_seed(random_state), 1) for random_state in spec.states.tolist()
        ]
        seeds = Seeds(*np.concatenate(member_seeds, axis=1))._replace(draws=spec.seeds)
        target = fit_targets.to_engine_target(bootstrap=True)
        sampling = spec.sampling
        trees = grow_forest(
            fit_inputs.table, target, sampling, parameters, seeds, task.n_threads, task.progress
        )
        return cls(spec, CARTState(fit_inputs.schema, trees, parameters))

    def build_estimators(self) -> list[Any]:
        spec = self.recipe
        member_specs = [
            TreeMemberSpec(spec.learner, self.grown.settings, random_state)
            for random_state in spec.states.tolist()
        ]
        members = make_member_trees(self.grown, member_specs, spec.classes)
        for member in members if spec.classes is not None else ():
            member.classes_ = spec.classes
        return members

    def create_predictor(self, X: EncodedInput, request: PredictionRequest) -> TreeMemberPredictor:
        votes = self.recipe.classes is not None and request.method == "predict"
        return TreeMemberPredictor(self.grown.trees, X.table, votes, request.n_threads)

    def sum_predictions(self, X: EncodedInput, request: PredictionRequest) -> NDArray[np.float64]:
        predictor = self.create_predictor(X, request)
        if request.exclusion_mask is None:
            return predictor.sum_predictions(NO_EXCLUSIONS, len(self.grown))
        return predictor.sum_predictions(
            request.exclusion_mask,
            count_oob_members(request.exclusion_mask, X.table.n_rows, request.n_threads),
        )

    def predict_members(self, X: EncodedInput, request: PredictionRequest) -> NDArray[np.float64]:
        exclusion_mask = NO_EXCLUSIONS if request.exclusion_mask is None else request.exclusion_mask
        return np.concatenate(
            self.create_predictor(X, request).map_predictions(
                lambda rows, predictions: predictions, exclusion_mask
            )
        )
