"""Training and prediction on a Dask cluster. It needs `pip install "bagwood[dask]"`."""

from bagwood.storage.optional_dependencies import require_extra

with require_extra("dask"):
    from bagwood.dask.fitting import fit
    from bagwood.dask.prediction import (
        decision_function,
        predict,
        predict_proba,
        score_samples,
        transform,
    )

__all__ = ["decision_function", "fit", "predict", "predict_proba", "score_samples", "transform"]
