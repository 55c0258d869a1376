"""Model inspection: importances, SHAP values, proximities, and bias-variance decomposition."""

lazy from bagwood.inspection.attributions import AnomalyCauses, ShapValues
lazy from bagwood.inspection.bias_and_variance import bias_variance
lazy from bagwood.inspection.decomposition import Comparison, Decomposition
lazy from bagwood.inspection.explanations import explain_anomalies, shap_values
lazy from bagwood.inspection.importance import Importances, oob_importance
lazy from bagwood.inspection.oob_error_curve import Curve, oob_curve
lazy from bagwood.inspection.proximities import Proximities, proximity

__all__ = [
    "AnomalyCauses",
    "Comparison",
    "Curve",
    "Decomposition",
    "Importances",
    "Proximities",
    "ShapValues",
    "bias_variance",
    "explain_anomalies",
    "oob_curve",
    "oob_importance",
    "proximity",
    "shap_values",
]
