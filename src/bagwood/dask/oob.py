"""Out-of-bag estimates on partitions, from a subsample that fits in one process's memory."""

from typing import Any, NamedTuple

from bagwood.dask.dataset_summary import DatasetSummary
from bagwood.dask.indexed_rows import IndexedRows
from bagwood.estimators.oob.attributes import compute_oob_attributes, compute_oob_statistics
from bagwood.estimators.oob.conformal import Calibration
from bagwood.estimators.oob.evaluator import OOBEvaluator


class OOBSample(NamedTuple):
    rows: IndexedRows
    evaluator: OOBEvaluator


def compute_sample_oob_attributes(
    model: Any,
    oob_sample: OOBSample,
    summary: DatasetSummary,
    calibration: Calibration | None = None,
) -> dict[str, Any]:
    """Return the out-of-bag attributes. Predictions are included only if all rows were sampled."""
    evaluator = oob_sample.evaluator
    attributes = compute_oob_attributes(
        compute_oob_statistics(evaluator),
        evaluator.fit_targets,
        model.oob_score,
        model._votes,
        calibration,
    )
    if len(oob_sample.rows.row_ids) == summary.n_rows:
        return attributes
    return {name: attributes[name] for name in ("oob_score_", "_calibration")}
