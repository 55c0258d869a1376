"""Counter-based random numbers: each is a hash of a seed and a counter, with no mutable state."""

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.simd import Vector

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@inline_function
def hash_counter(seed: np.uint64, counter: int) -> np.uint64:
    """Return element `counter` of the SplitMix64 sequence that starts at `seed`."""
    bits = seed + np.uint64(counter + 1) * _GOLDEN_GAMMA
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@inline_function
def mix_seed(seed: np.uint64) -> np.uint64:
    """Derive a new seed at a third of the cost of `hash_counter`. `seed` must already be random."""
    bits = (seed + _GOLDEN_GAMMA) * _GOLDEN_GAMMA
    return bits ^ bits >> np.uint64(32)


@inline_function
def to_bounded_integer(bits: np.uint64, bound: int) -> int:
    """Map the high 32 random `bits` to an integer in [0, bound). Requires `bound < 2**31`."""
    return to_int64(bits >> np.uint64(32)) * bound >> 32


@inline_function
def to_unit_interval(bits: np.uint64) -> float:
    """Map the low 32 random `bits` to a float in (0, 1), independent of `to_bounded_integer`."""
    return (np.uint32(bits) + 0.5) * 2.0**-32


@inline_function
def hash_counter_vector(seed: np.uint64, counters: Vector) -> Vector:
    """Hash a vector of `counters` with the low 32 bits of `seed`, to random int32 values.

    Distinct counters give distinct results.
    """
    bits = counters * 0x9E3779B9 + seed
    bits = (bits ^ bits >> 16) * 0x85EBCA6B  # The MurmurHash3 finalizer.
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16
