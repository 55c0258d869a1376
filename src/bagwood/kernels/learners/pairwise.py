"""Squared distances and SVM kernel functions between one row and a block of rows.

A *block* contains VECTOR_LANES rows, with shape (n_features, VECTOR_LANES).
"""

import math
from typing import NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    bitcast_lanes,
    load,
    maximum,
    splat,
    store,
    where,
)


class SVMKernelParameters(NamedTuple):
    """An SVM kernel: exp(-gamma |a - b|²) if `is_rbf`, or else (gamma a·b + coef0) ** degree."""

    is_rbf: bool
    gamma: float
    coef0: float
    degree: int


# Smaller exponents give 0, which avoids slow subnormal float32 values.
_MIN_EXPONENT = -80.0
_LOG_2 = math.log(2)
# Has few significant bits, so its multiples are exact.
_LOG_2_HIGH = float(np.float32(_LOG_2))
_LOG_2_LOW = -1.904654299957768e-09
# Adding this rounds to an integer, and leaves its biased exponent in the low bits.
_ROUNDING_BIAS = 1.5 * 2**52 + 1023
_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(12, -1, -1))


@inline_function
def compute_block_squared_distances(block: Pointer, row: Pointer, n_features: int) -> Vector:
    """Return the squared Euclidean distance from `row` to each row of `block`.

    Summing squared differences loses no precision to a feature's offset or scale.
    """
    sums = splat(0, np.float64)
    for feature in range(n_features):
        differences = load(block, feature * VECTOR_LANES) - row[feature]
        sums += differences * differences
    return sums


@inline_function
def _compute_exp(exponents: Vector) -> Vector:
    """Return exp(`exponents`) to about 1 ULP, as 2**binary_exponent * exp(remainder).

    The result must not overflow. NaN gives 0.
    """
    clipped = maximum(splat(_MIN_EXPONENT, np.float64), exponents)
    biased = clipped * (1 / _LOG_2) + _ROUNDING_BIAS
    binary_exponent = biased - _ROUNDING_BIAS
    remainder = clipped - binary_exponent * _LOG_2_HIGH - binary_exponent * _LOG_2_LOW
    series = splat(0, np.float64)
    for coefficient in _TAYLOR_COEFFICIENTS:
        series = series * remainder + coefficient
    powers = bitcast_lanes(bitcast_lanes(biased, np.int64) << 52, np.float64)
    return where(clipped > _MIN_EXPONENT, series * powers, 0)


@inline_function
def _compute_nonlinearity(parameters: SVMKernelParameters, arguments: Vector) -> Vector:
    """Return exp(`arguments`) for an RBF kernel, or else `arguments ** parameters.degree`."""
    if parameters.is_rbf:
        return _compute_exp(arguments)
    powers = splat(1, np.float64)
    degree = parameters.degree
    while degree:
        if degree & 1:
            powers *= arguments
        arguments *= arguments
        degree >>= 1
    return powers


@inline_function
def compute_block_kernel_values(
    parameters: SVMKernelParameters, block: Pointer, row: Pointer, n_features: int
) -> Vector:
    """Return the SVM kernel's value between `row` and each row of `block`."""
    if parameters.is_rbf:
        arguments = compute_block_squared_distances(block, row, n_features) * -parameters.gamma
    else:
        dot_products = splat(0, np.float64)
        for feature in range(n_features):
            dot_products += load(block, feature * VECTOR_LANES) * row[feature]
        arguments = dot_products * parameters.gamma + parameters.coef0
    return _compute_nonlinearity(parameters, arguments)


@kernel
def apply_kernel_nonlinearity(
    parameters: SVMKernelParameters, arguments: Array1D[np.float64]
) -> None:
    """Replace `arguments` in place with their exponentials (RBF) or powers (polynomial).

    `len(arguments)` must be a multiple of VECTOR_LANES.
    """
    element_count = len(arguments)
    arguments = to_pointers(arguments)
    start = 0
    while start < element_count:
        store(arguments, start, _compute_nonlinearity(parameters, load(arguments, start)))
        start += VECTOR_LANES
