"""Statistics over an ensemble's members: importance, SHAP values and proximity."""
