"""The public estimators: parameters, validation and docstrings around the engine."""

lazy from bagwood.estimators.bagging.bagging import BaggingClassifier, BaggingRegressor
lazy from bagwood.estimators.forest.embedding import RandomTreesEmbedding
lazy from bagwood.estimators.forest.extra_trees import ExtraTreesClassifier, ExtraTreesRegressor
lazy from bagwood.estimators.forest.isolation_forest import IsolationForest
lazy from bagwood.estimators.forest.quantile_forest import RandomForestQuantileRegressor
lazy from bagwood.estimators.forest.random_forest import (
    RandomForestClassifier,
    RandomForestRegressor,
)
lazy from bagwood.estimators.fusion.fusion import FusionClassifier, FusionRegressor
lazy from bagwood.estimators.merging import merge
lazy from bagwood.estimators.tree.decision_tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
)
lazy from bagwood.estimators.tree.multiway import C45Classifier, ID3Classifier

__all__ = [
    "BaggingClassifier",
    "BaggingRegressor",
    "C45Classifier",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "ExtraTreeClassifier",
    "ExtraTreeRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "FusionClassifier",
    "FusionRegressor",
    "ID3Classifier",
    "IsolationForest",
    "RandomForestClassifier",
    "RandomForestQuantileRegressor",
    "RandomForestRegressor",
    "RandomTreesEmbedding",
    "merge",
]
