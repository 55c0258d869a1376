"""The validated targets and weights of a fit."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import encode_groups
from bagwood.engine.tree.parameters import TrainingTarget


@dataclass(frozen=True)
class FitTargets:
    """The validated `y`, `sample_weight` and `groups`, and the attributes derived from them."""

    y: NDArray  # Regression targets or class indices, as in `TrainingTarget`.
    sample_weight: NDArray | None  # 0 for every excluded row, whatever excludes it.
    n_classes: int = 0
    output_starts: tuple[int, ...] = ()
    class_weight: NDArray | None = None  # (n_rows,)
    balance_each_tree: bool = False  # Replaces `class_weight` if the trees sample rows.
    fitted_attributes: dict[str, Any] = field(default_factory=dict)
    group_indices: NDArray | None = None  # (n_rows,), in range(n_groups).

    @property
    def n_outputs(self) -> int:
        return max(len(self.output_starts) - 1, 1)

    @property
    def is_active(self) -> NDArray[np.bool_]:
        weights = self.sample_weight
        return np.full(len(self.y), True) if weights is None else weights > 0

    def attach_groups(self, groups: Any) -> FitTargets:
        if groups is None:
            return self
        return replace(self, group_indices=encode_groups(groups, len(self.y)))

    def to_engine_target(self, bootstrap: bool) -> TrainingTarget:
        """Return the targets and weights in the engine's form.

        With `bootstrap`, `sample_weight` is omitted, because it sets the sampling probabilities.
        `class_weight` always applies within each tree.
        """
        is_balanced = bootstrap and self.balance_each_tree
        weight_factors = (
            () if is_balanced else (self.class_weight, None if bootstrap else self.sample_weight)
        )
        weights = tuple(factor for factor in weight_factors if factor is not None)
        return TrainingTarget(self.y, self.n_classes, weights, is_balanced, self.output_starts)
