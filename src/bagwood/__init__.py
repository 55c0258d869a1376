"""Fast forests for real tables, with scikit-learn's interface."""

# Lazy, so that the command's help doesn't wait for Numba and scikit-learn.
lazy from bagwood.estimators import (
    BaggingClassifier,
    BaggingRegressor,
    C45Classifier,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    FusionClassifier,
    FusionRegressor,
    ID3Classifier,
    IsolationForest,
    RandomForestClassifier,
    RandomForestQuantileRegressor,
    RandomForestRegressor,
    RandomTreesEmbedding,
    merge,
)
lazy from bagwood.inspection.noise_filter import NoiseFilter
lazy from bagwood.storage.model_file import load, save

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
    "NoiseFilter",
    "RandomForestClassifier",
    "RandomForestQuantileRegressor",
    "RandomForestRegressor",
    "RandomTreesEmbedding",
    "inspection",
    "load",
    "merge",
    "save",
]
