"""Compute the gain of thresholds from the sums on their left.

Each formula measures how far the two children diverge from the node's own distribution. Subtracting
the children's impurity from the node's would lose a rare class to float32 rounding. Gains are
comparable only within one node.
"""

import numpy as np

from bagwood.kernels.criteria.growth_context import (
    NO_GAIN,
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    AbsoluteError,
    ClassImpurity,
    Criterion,
    MultiOutputCriterion,
    SquaredError,
)
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    Vector,
    bitcast_lanes,
    convert_lanes,
    maximum,
    minimum,
    splat,
    where,
)

_SQRT_HALF_BITS = int(np.float32(np.sqrt(0.5)).view(np.int32))
_LOG_2 = np.log(2)


@inline_function
def has_weighted_target(criterion: Criterion) -> bool:
    """Return whether `criterion` has one channel of weighted targets instead of one per class."""
    return False


@has_weighted_target.register(SquaredError, AbsoluteError)
def _has_weighted_target_regression(criterion: SquaredError) -> bool:
    return True


@inline_function
def count_scored_channels(criterion: Criterion, n_segments: int) -> int:
    """Return the number of target channels that the gain depends on."""
    return n_segments


@count_scored_channels.register(ClassImpurity)
def _count_scored_channels_class_impurity(criterion: ClassImpurity, n_segments: int) -> int:
    # With two classes, the second contributes the same to the Gini gain as the first.
    return n_segments - ((n_segments == 2) & (not criterion.use_entropy))


@inline_function
def _get_child_sums(
    sums: Pointer, stride: int, totals: Pointer, channel: int
) -> tuple[Vector, Vector]:
    """Return the left and right sums of `channel` as float32."""
    left_sums = sums[channel * stride]
    return convert_lanes(left_sums, np.float32), convert_lanes(
        totals[channel] - left_sums, np.float32
    )


@inline_function
def compute_gain(
    criterion: Criterion, sums: Pointer, stride: int, totals: Pointer, n_segments: int
) -> Vector:
    """Return the gains of 16 thresholds, whose left sums are `sums[channel * stride]`.

    `totals[channel]` is a scalar for one node, or a vector with one node in each lane. The gain of
    a threshold with an empty child is undefined.
    """
    raise NotImplementedError


@inline_function
def _compute_squared_error_gain(
    sums: Pointer, stride: int, totals: Pointer, n_channels: int
) -> Vector:
    """Return left_weight * right_weight * (left mean - right mean)**2, summed over channels."""
    left_weight, right_weight = _get_child_sums(sums, stride, totals, WEIGHT_CHANNEL)
    sum_of_squares = splat(0, np.float32)
    channel = TARGET_CHANNEL
    while channel < TARGET_CHANNEL + n_channels:
        left_target, right_target = _get_child_sums(sums, stride, totals, channel)
        difference = left_target * right_weight - right_target * left_weight
        sum_of_squares += difference * difference
        channel += 1
    return sum_of_squares / (left_weight * right_weight)


@compute_gain.register(SquaredError)
def _compute_gain_squared_error(
    criterion: Criterion, sums: Pointer, stride: int, totals: Pointer, n_segments: int
) -> Vector:
    return _compute_squared_error_gain(sums, stride, totals, n_segments)


@inline_function
def _compute_log(x: Vector) -> Vector:
    """Return the natural logarithm of `x`, to float32 precision even near 1. It is finite at 0."""
    bits = bitcast_lanes(x, np.int32)
    exponent = (bits + (128 << 23) - _SQRT_HALF_BITS >> 23) - 128
    # The mantissa is in [sqrt(1/2), sqrt(2)).
    mantissa = bitcast_lanes(bits - (exponent << 23), np.float32)
    z = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 artanh(z).
    z_squared = z * z
    series = 2 + z_squared * (2 / 3 + z_squared * (2 / 5 + z_squared * (2 / 7)))
    return convert_lanes(exponent, np.float32) * _LOG_2 + z * series


@inline_function
def _compute_divergence(observed: Vector, expected: Vector) -> Vector:
    """Return observed * log(observed / expected) - (observed - expected).

    The second term sums to zero over both children, and cancels the rounding error of the first.
    """
    ratio = observed / expected
    return expected * (ratio * _compute_log(ratio) - (ratio - 1))


@inline_function
def _compute_split_entropy(fraction: Vector) -> Vector:
    """Return the entropy of a split whose smaller child has this `fraction` of the weight."""
    complement = 1 - fraction
    # Restores what rounding `complement` removes from -complement * log(complement).
    rounding_correction = fraction - (1 - complement)
    return (
        rounding_correction
        - fraction * _compute_log(fraction)
        - complement * _compute_log(complement)
    )


@inline_function
def _compute_information_gain(
    use_gain_ratio: bool, sums: Pointer, stride: int, totals: Pointer, n_channels: int
) -> Vector:
    """Return the gain for entropy or Poisson deviance, or the gain ratio if `use_gain_ratio`."""
    left_weight, right_weight = _get_child_sums(sums, stride, totals, WEIGHT_CHANNEL)
    information = splat(0, np.float32)
    node_weight = convert_lanes(splat(totals[WEIGHT_CHANNEL], np.int32), np.float32)
    for channel in range(TARGET_CHANNEL, TARGET_CHANNEL + n_channels):
        left_target, right_target = _get_child_sums(sums, stride, totals, channel)
        node_mean = convert_lanes(splat(totals[channel], np.int32), np.float32) / node_weight
        divergence = _compute_divergence(
            left_target, left_weight * node_mean
        ) + _compute_divergence(right_target, right_weight * node_mean)
        information += where(node_mean > 0, divergence, 0)
    if use_gain_ratio:
        information /= _compute_split_entropy(minimum(left_weight, right_weight) / node_weight)
    return maximum(information, 0)


@compute_gain.register(ClassImpurity)
def _compute_gain_class_impurity(
    criterion: ClassImpurity, sums: Pointer, stride: int, totals: Pointer, n_segments: int
) -> Vector:
    if criterion.use_entropy:
        return _compute_information_gain(criterion.use_gain_ratio, sums, stride, totals, n_segments)
    return _compute_squared_error_gain(
        sums, stride, totals, count_scored_channels(criterion, n_segments)
    )


@compute_gain.register(MultiOutputCriterion)
def _compute_gain_multi_output(
    criterion: MultiOutputCriterion, sums: Pointer, stride: int, totals: Pointer, n_segments: int
) -> Vector:
    if not criterion.is_logarithmic:
        return _compute_squared_error_gain(sums, stride, totals, n_segments)
    information = _compute_information_gain(
        criterion.use_gain_ratio, sums, stride, totals, n_segments
    )
    for channel in range(
        TARGET_CHANNEL, TARGET_CHANNEL + (0 if criterion.is_classification else n_segments)
    ):
        # A Poisson leaf must not predict 0.
        left_target, right_target = _get_child_sums(sums, stride, totals, channel)
        information = where(minimum(left_target, right_target) > 0, information, NO_GAIN)
    return information


@inline_function
def compute_impurity_decrease(
    criterion: Criterion, raw_gain: float, node_weight: int, n_segments: int, target_unit: float
) -> float:
    """Convert `raw_gain` to the impurity decrease times `node_weight`, the quantized weight.

    Return infinity for a gain ratio, which cannot be converted.
    """
    return raw_gain * target_unit * target_unit / node_weight


@compute_impurity_decrease.register(ClassImpurity)
def _compute_impurity_decrease_class_impurity(
    criterion: ClassImpurity, raw_gain: float, node_weight: int, n_segments: int, target_unit: float
) -> float:
    if criterion.use_entropy:
        return np.inf if criterion.use_gain_ratio else raw_gain / _LOG_2
    return raw_gain * (2 if n_segments == 2 else 1) / node_weight


@compute_impurity_decrease.register(MultiOutputCriterion)
def _compute_impurity_decrease_multi_output(
    criterion: MultiOutputCriterion,
    raw_gain: float,
    node_weight: int,
    n_segments: int,
    target_unit: float,
) -> float:
    target_unit = 1.0 if criterion.is_classification else target_unit
    raw_gain = raw_gain / criterion.n_outputs
    if not criterion.is_logarithmic:
        return raw_gain * target_unit * target_unit * (1 + criterion.is_binary_gini) / node_weight
    return (
        np.inf
        if criterion.use_gain_ratio
        else raw_gain * target_unit / (_LOG_2 if criterion.is_classification else 1)
    )


@compute_impurity_decrease.register(AbsoluteError)
def _compute_impurity_decrease_absolute_error(
    criterion: AbsoluteError, raw_gain: float, node_weight: int, n_segments: int, target_unit: float
) -> float:
    return raw_gain * target_unit / criterion.n_outputs
