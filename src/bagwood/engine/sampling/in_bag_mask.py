"""The in-bag mask, which records the training rows that each member sampled."""

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.sampling.sampler import RowSampler
from bagwood.parallel.threads import make_slices, map_ordered, map_tasks

_BATCH_ROWS = 2**18  # Members times rows in one task.
_MASK_WORDS_PER_TASK = 2**11


def compute_in_bag_mask(
    sampler: RowSampler, seeds: NDArray[np.uint64], n_threads: int
) -> NDArray[np.uint16]:
    """Return a bit for each member and row, which is set if the row is in bag.

    The bits are packed little-endian, with shape (len(seeds), ceil(n_rows / 16)).
    """
    in_bag_mask = np.zeros((len(seeds), (sampler.n_rows + 15) // 16), np.uint16)
    batches = make_slices(len(seeds), _BATCH_ROWS // sampler.n_rows + 1)
    cancel_flag = np.zeros(1, np.int32)

    def fill_mask(members: slice) -> None:
        packed = np.packbits(
            sampler.compute_in_bag(seeds[members], cancel_flag), axis=1, bitorder="little"
        )
        in_bag_mask.view(np.uint8)[members, : packed.shape[1]] = packed

    with map_ordered(fill_mask, batches, n_threads, lambda: cancel_flag.fill(1)) as results:
        list(results)
    return in_bag_mask


def count_oob_members(
    in_bag_mask: NDArray[np.uint16], n_rows: int, n_threads: int
) -> NDArray[np.int32]:
    """Return the number of members for which each row is out of bag, shaped (n_rows, 1).

    `in_bag_mask` is the result of `compute_in_bag_mask`.
    """
    oob_counts = np.full(16 * in_bag_mask.shape[1], len(in_bag_mask), np.int32)

    def subtract_in_bag(word_slice: slice) -> None:
        for members in make_slices(len(in_bag_mask), 255):  # uint8 sums are the fastest.
            is_in_bag = np.unpackbits(
                in_bag_mask[members, word_slice].view(np.uint8), axis=1, bitorder="little"
            )
            oob_counts[16 * word_slice.start : 16 * word_slice.stop] -= is_in_bag.sum(
                axis=0, dtype=np.uint8
            )

    map_tasks(subtract_in_bag, make_slices(in_bag_mask.shape[1], _MASK_WORDS_PER_TASK), n_threads)
    return oob_counts[:n_rows, None]
