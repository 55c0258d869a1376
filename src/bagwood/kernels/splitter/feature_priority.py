"""Give each feature a hashed *priority* in each node, to break ties, which small nodes often have.

With at most MAX_PRIORITY_FEATURES features, they can also be tried in descending priority. The only
state of that order is one bit for each feature that is known to be constant, so any number of nodes
can be queued.
"""

import numpy as np

from bagwood.kernels.common.rng import hash_counter_vector
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import Vector, maximum, splat

MAX_PRIORITY_FEATURES = 64  # The number of bits in the mask of constant features.
# Every feature's priority is strictly between these two.
NO_PRIORITY = 0
PRIORITY_UPPER_BOUND = 2**31 - 1


@inline_function
def compute_priorities(seed: np.uint64 | Vector, features: Vector) -> Vector:
    """Return the priority of each of `features` in the node with this `seed`.

    The low six bits of `priority - 1` are those of the feature index.
    """
    return (
        hash_counter_vector(seed, features) >> 2 & -MAX_PRIORITY_FEATURES
        | features & MAX_PRIORITY_FEATURES - 1
    ) + 1


@inline_function
def decode_priority_feature(priority: int | Vector) -> int | Vector:
    """Return the feature with this `priority`, in a table of at most MAX_PRIORITY_FEATURES."""
    return priority - 1 & MAX_PRIORITY_FEATURES - 1


@inline_function
def find_next_priority(
    priorities: Pointer, n_vectors: int, previous_priority: int | Vector
) -> Vector:
    """Return each lane's highest of `priorities` below `previous_priority`, or NO_PRIORITY."""
    next_priority = splat(NO_PRIORITY, np.int32)
    vector_index = 0
    while vector_index < n_vectors:
        next_priority = maximum(
            next_priority, priorities[vector_index] & (priorities[vector_index] < previous_priority)
        )
        vector_index += 1
    return next_priority
