import numpy as np

from bagwood.data.schema import MAX_COLUMNS
from bagwood.engine.tree.trees import concatenate_tree_arrays
from bagwood.kernels.tree.layout import FEATURE_SHIFT, NODE
from reference import grow_trees, make_noisy_dataset


def test_concatenation_beyond_estimated_capacity_keeps_all_trees():
    X, y = make_noisy_dataset(2, "gini", n_rows=2000)
    X[:, 1] = np.arange(2000) % 50
    batches = [
        grow_trees(X, y, "gini", n_trees=n_trees, max_depth=depth, categorical=[1]).trees.arrays
        for n_trees, depth in [(1, 1), (2, 9), (1, 3), (3, 14)]
    ]
    joined = concatenate_tree_arrays(iter(batches), 7)
    for name in joined._fields[:-1]:
        expected = np.concatenate([getattr(batch, name) for batch in batches])
        np.testing.assert_array_equal(getattr(joined, name), expected)
    sizes = np.concatenate([np.diff(batch.starts, axis=0) for batch in batches])
    np.testing.assert_array_equal(np.diff(joined.starts, axis=0), sizes)


def test_node_test_field_fits_max_column_index():
    assert np.iinfo(NODE["test"]).max >= MAX_COLUMNS << FEATURE_SHIFT
