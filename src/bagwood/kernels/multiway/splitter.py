"""Score each feature's split of a node, and select one by the rule of ID3 or C4.5.

*Information* is entropy times weight, in bits: w log2 w for the total weight w, minus the same term
for each class. The *gain* of a split is the decrease in information of the rows whose value is
known, divided by the weight of all rows. The *gain ratio* divides that by the entropy of the branch
weights.
"""

from typing import Any

import numpy as np

from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.multiway.histogram import (
    build_class_histogram,
    compute_x_log_x,
    read_node_keys,
)
from bagwood.kernels.multiway.state import MultiwayContext, NodeWorkspace
from bagwood.kernels.ranking.ranked_table import MISSING_KEY

NO_FEATURE = -1
# Fractional weights that should sum to min_cases may round to just below it.
WEIGHT_TOLERANCE = 1e-6
# Gains this close are tied, and the first wins, regardless of summation order.
_GAIN_TOLERANCE = 1e-10

# C4.5's constants.
_AVERAGE_GAIN_TOLERANCE = 1e-3
# The minimum weight on each side of a threshold, as a fraction of the mean class weight.
_MIN_SIDE_FRACTION = 0.1
_MAX_REQUIRED_SIDE_WEIGHT = 25.0
# A feature with at least this many branches per unit of weight is high-cardinality.
_HIGH_CARDINALITY_RATIO = 0.3


@inline_function
def _score_branches(
    context: MultiwayContext, workspace: NodeWorkspace, start: int, end: int, score: Any
) -> tuple[float, float]:
    """Score a split with one branch per key in `workspace.histogram_entries[start:end]`.

    Return the information after the split, and the sum of w log2 w over the branch weights. The
    information is inf unless at least two branches have a weight of `min_cases` or more.
    """
    entries = workspace.histogram_entries
    information = 0.0
    split_terms = 0.0
    n_valid_branches = 0
    while start < end:
        key_end = start
        weight = 0.0
        while key_end < end and entries[key_end].key == entries[start].key:
            workspace.classes[entries[key_end].label].left += entries[key_end].weight
            weight += entries[key_end].weight
            key_end += 1
        for i in range(start, key_end):
            class_totals = workspace.classes[entries[i].label]
            information -= compute_x_log_x(context, class_totals.left)
            class_totals.left = 0.0
        split_terms += compute_x_log_x(context, weight)
        n_valid_branches += weight >= context.min_cases - WEIGHT_TOLERANCE
        score.ways += 1
        start = key_end
    return information + split_terms if n_valid_branches >= 2 else np.inf, split_terms


@inline_function
def _score_thresholds(
    context: MultiwayContext,
    workspace: NodeWorkspace,
    start: int,
    end: int,
    known_weight: float,
    class_terms: float,
    score: Any,
) -> tuple[float, float]:
    """Find the best threshold in `workspace.histogram_entries[start:end]`.

    Store its adjacent keys in `score`. Return the information after the split, or inf if no
    threshold is valid, and the sum of w log2 w over the two sides. `class_terms` is the sum of w
    log2 w over the classes.
    """
    min_side_weight = context.min_cases
    if context.is_c45:
        min_side_weight = max(
            min_side_weight,
            min(_MIN_SIDE_FRACTION * known_weight / context.n_classes, _MAX_REQUIRED_SIDE_WEIGHT),
        )
    # Without a minimum, use -inf: a tiny side's weight may round to below 0.
    min_side_weight = min_side_weight - WEIGHT_TOLERANCE if min_side_weight else -np.inf
    entries = workspace.histogram_entries
    left_weight = 0.0
    best_information = np.inf
    best_split_terms = 0.0
    n_thresholds = 0
    for i in range(start, end - 1):
        class_totals = workspace.classes[entries[i].label]
        weight = entries[i].weight
        class_totals.left, class_totals.right, left_weight = (
            class_totals.left + weight,
            class_totals.right - weight,
            left_weight + weight,
        )
        term = compute_x_log_x(context, class_totals.left) + compute_x_log_x(
            context, class_totals.right
        )
        class_terms = class_terms + (term - class_totals.term)
        class_totals.term = term
        if (
            entries[i].key != entries[i + 1].key
            and min(left_weight, known_weight - left_weight) >= min_side_weight
        ):
            split_terms = compute_x_log_x(context, left_weight) + compute_x_log_x(
                context, known_weight - left_weight
            )
            n_thresholds += 1
            if split_terms - class_terms < best_information - _GAIN_TOLERANCE * known_weight:
                best_information = split_terms - class_terms
                best_split_terms = split_terms
                score.low, score.high = entries[i].key, entries[i + 1].key
    if context.is_c45 and n_thresholds:
        # C4.5 Release 8's penalty: the bits that encode the threshold.
        best_information += np.log2(n_thresholds)
    return best_information, best_split_terms


@inline_function
def score_feature(
    context: MultiwayContext,
    workspace: NodeWorkspace,
    feature: int,
    row_count: int,
    node_weight: float,
) -> None:
    """Fill `workspace.scores[feature]`. The gain is -inf if `feature` has no valid split."""
    score = workspace.scores[feature]
    key_range = read_node_keys(context, workspace, feature, row_count)
    score.gain = -np.inf
    score.ratio = 0.0
    score.ways = 0
    if key_range.low >= key_range.high:
        return
    n_classes = workspace.progress[0].n_classes
    n_entries = build_class_histogram(workspace, row_count, key_range)
    for class_position in range(n_classes):
        workspace.classes[class_position].left, workspace.classes[class_position].right = (
            0.0,
            workspace.classes[class_position].weight,
        )
    start = 0
    missing_weight = 0.0
    class_terms = 0.0
    while workspace.histogram_entries[start].key == MISSING_KEY:
        workspace.classes[
            workspace.histogram_entries[start].label
        ].right -= workspace.histogram_entries[start].weight
        missing_weight += workspace.histogram_entries[start].weight
        start += 1
    for class_position in range(n_classes):
        workspace.classes[class_position].term = compute_x_log_x(
            context, workspace.classes[class_position].right
        )
        class_terms += workspace.classes[class_position].term
    known_weight = node_weight - missing_weight
    is_categorical = context.n_levels[feature] > 0
    if is_categorical:
        information_after, split_terms = _score_branches(
            context, workspace, start, n_entries, score
        )
    else:
        information_after, split_terms = _score_thresholds(
            context, workspace, start, n_entries, known_weight, class_terms, score
        )
    gain = (compute_x_log_x(context, known_weight) - class_terms - information_after) / node_weight
    if gain > _GAIN_TOLERANCE:
        # In the split entropy, the rows with a missing value count as one more branch.
        split_entropy = (
            compute_x_log_x(context, node_weight)
            - split_terms
            - compute_x_log_x(context, missing_weight)
        ) / node_weight
        score.gain, score.ratio = gain, gain / max(split_entropy, gain)
    elif information_after < np.inf and (is_categorical or not context.is_c45):
        score.gain = 0.0


@inline_function
def record_root_scores(
    context: MultiwayContext, workspace: NodeWorkspace, root_weight: float
) -> None:
    """Save the root's scores, and select the features that count toward the average gain.

    High-cardinality features, such as IDs, would inflate the average. They are excluded unless all
    features are high-cardinality.
    """
    n_features = context.ranks.n_features
    n_averaged = 0
    for feature in range(n_features):
        workspace.root_scores[feature] = workspace.scores[feature]
        workspace.is_in_average[feature] = (
            workspace.scores[feature].ways < _HIGH_CARDINALITY_RATIO * root_weight
        )
        n_averaged += workspace.is_in_average[feature]
    for feature in range(0 if n_averaged else n_features):
        workspace.is_in_average[feature] = True


@inline_function
def select_split_feature(context: MultiwayContext, workspace: NodeWorkspace) -> int:
    """Return the feature to split on, or NO_FEATURE.

    ID3 selects the highest gain, even if it is 0. C4.5 selects the highest gain ratio among the
    features with at least average gain.
    """
    n_features = context.ranks.n_features
    scores = workspace.scores
    best_feature = NO_FEATURE
    best_criterion = -1.0
    min_gain = 0.0
    if context.is_c45:
        gain_sum = 0.0
        gain_count = 0
        for feature in range(n_features):
            if workspace.is_in_average[feature] and scores[feature].gain >= 0:
                gain_sum = gain_sum + scores[feature].gain
                gain_count = gain_count + 1
        best_criterion = 0.0
        min_gain = gain_sum / gain_count - _AVERAGE_GAIN_TOLERANCE if gain_count else np.inf
    for feature in range(n_features):
        criterion = scores[feature].ratio if context.is_c45 else scores[feature].gain
        if scores[feature].gain >= min_gain and criterion > best_criterion + _GAIN_TOLERANCE:
            best_feature = feature
            best_criterion = criterion
    return best_feature
