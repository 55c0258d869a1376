"""Radix sort and binary search for use inside kernels."""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.signatures import Array1D

RADIX_BITS = 8
_MAX_ITEMS_FOR_QUADRATIC_SORT = 24


class SortWorkspace(NamedTuple):
    """Buffers for `radix_sort_items`."""

    items: Array1D[np.int64]  # Capacity: three times the number of items to sort.
    digit_counts: Array1D[np.int32]


@inline_function
def radix_sort_items(workspace: SortWorkspace, item_count: int, max_key: int) -> Pointer:
    """Stably sort `workspace.items[:item_count]` by the high 32 bits, which are at most `max_key`.

    Return a pointer to the sorted items, which may be at an offset in `workspace.items`. Short
    inputs are sorted by counting each item's predecessors, and others by LSD radix sort.
    """
    items = workspace.items
    temporary_buffer = workspace.items + item_count
    digit_counts = workspace.digit_counts
    if item_count <= _MAX_ITEMS_FOR_QUADRATIC_SORT:
        for i in range(item_count):
            n_before = 0
            for j in range(item_count):
                n_before += (items[j] >> 32) - (j < i) < items[i] >> 32
            temporary_buffer[n_before] = items[i]
        return temporary_buffer
    shift = 32
    digit_mask = (1 << RADIX_BITS) - 1
    while max_key >> shift - 32:
        max_digit = min(max_key >> shift - 32, digit_mask)
        for digit in range(max_digit + 2):
            digit_counts[digit] = 0
        for i in range(item_count):
            digit_counts[(items[i] >> shift & digit_mask) + 1] += 1
        for digit in range(max_digit):
            digit_counts[digit + 1] += digit_counts[digit]
        for i in range(item_count):
            digit = items[i] >> shift & digit_mask
            temporary_buffer[digit_counts[digit]] = items[i]
            digit_counts[digit] += 1
        items, temporary_buffer, shift = temporary_buffer, items, shift + RADIX_BITS
    return items


@inline_function
def find_lower_bound(values: Pointer, start: int, end: int, target: int) -> int:
    """Return the leftmost insertion index for `target` in the ascending `values[start:end]`."""
    while start < end:
        middle = start + end >> 1
        if values[middle] < target:
            start = middle + 1
        else:
            end = middle
    return start
