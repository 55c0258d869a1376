import numpy as np
import pytest
import scipy.sparse
from scipy.stats import rankdata

from bagwood.engine.grower.ranking import rank_dense_table, rank_sparse_table, read_column_ranks
from reference import make_table


def unpack_ranks(ranks):
    """Return the row-major and column-major ranks, each with shape (n_rows, n_features)."""
    shape, rank_bytes = (ranks.n_rows, ranks.n_features), ranks.row_rank_bytes
    by_row = ranks.by_row[: np.prod(shape) * rank_bytes].reshape(
        *shape, rank_bytes
    ) @ 256 ** np.arange(rank_bytes)
    columns = [read_column_ranks(ranks, feature) for feature in range(ranks.n_features)]
    return by_row, np.column_stack(columns)


def make_edge_case_columns(n_rows):
    rng = np.random.default_rng(n_rows)
    tiny, huge = np.finfo(float).smallest_subnormal, np.finfo(float).max
    X = np.column_stack(
        [
            rng.normal(size=n_rows),
            rng.integers(-3, 4, n_rows) * 7,
            rng.integers(-(10**9), 10**9, n_rows),
            rng.choice([0.0, -0.0, 0.5, tiny, -tiny, huge, -huge], n_rows),
            1 + rng.integers(5000, size=n_rows) * 2.0**-52,  # These differ only in their last bits.
            -1.7e9 - rng.random(n_rows) * 1e-4,
            2.0**60 + rng.integers(3, size=n_rows) * 256,
            rng.normal(size=n_rows).round(2),
            rng.normal(size=n_rows).round(1).astype(np.float32),
            rng.choice([0.1, np.float32(0.1), 0.3], n_rows),  # Two values are nearest to 0.1.
            rng.choice([0.1 + 0.2, 0.3, 1.5], n_rows),
            1e15 + rng.integers(9, size=n_rows) / 8,
            np.full(n_rows, 0.1),
            np.full(n_rows, np.nan),
        ]
    )
    return np.c_[X, np.where(rng.random(X.shape) < 0.2, np.nan, X)]


def compute_dense_ranks(X):
    return np.nan_to_num(rankdata(X, "dense", axis=0, nan_policy="omit"))


@pytest.mark.parametrize("n_rows", [1, 2, 15, 16, 17, 300, 70_000])
@pytest.mark.parametrize("layout", ["C", "F"])
def test_ranks_are_dense_and_missing_is_zero(n_rows, layout):
    X = np.asarray(make_edge_case_columns(n_rows), order=layout)
    order = np.random.default_rng(0).permutation(n_rows)[: max(1, n_rows - 3)].astype(np.int32)
    for copy in unpack_ranks(rank_dense_table(make_table(X), order, False, 2)):
        np.testing.assert_array_equal(copy, compute_dense_ranks(X[order]))


@pytest.mark.parametrize("n_rows", [1, 17, 3000])
def test_spaced_ranks_preserve_distinct_values(n_rows):
    X = make_edge_case_columns(n_rows)
    for copy in unpack_ranks(
        rank_dense_table(make_table(X), np.arange(n_rows, dtype=np.int32), True, 2)
    ):
        np.testing.assert_array_equal(
            compute_dense_ranks(np.where(copy, copy, np.nan)), compute_dense_ranks(X)
        )


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("n_rows", [2, 21, 31, 3000])
@pytest.mark.parametrize("spaced", [False, True])
def test_ranks_are_independent_of_dtype(dtype, n_rows, spaced):
    X = np.random.default_rng(0).integers(256, size=(n_rows, 50)) * 1.0
    order = np.arange(n_rows, dtype=np.int32)
    actual, expected = (
        rank_dense_table(make_table(x), order, spaced, 1) for x in (X.astype(dtype), X)
    )
    np.testing.assert_array_equal(unpack_ranks(actual), unpack_ranks(expected))


def test_extreme_sentinels_preserve_spacing_of_other_values():
    x = np.random.default_rng(0).lognormal(0, 2, 2000)
    X = np.r_[x, -1e30, 1e12, 1e12][:, None]
    keys = unpack_ranks(rank_dense_table(make_table(X), np.arange(2003, dtype=np.int32), True, 1))[
        0
    ][:, 0]
    key_range = np.ptp(keys[:2000])
    np.testing.assert_allclose(
        (keys[:2000] - keys[:2000].min()) / key_range, x / x.max(), atol=1e-3
    )
    assert key_range < np.ptp(keys) / 50


@pytest.mark.parametrize("n_rows", [9, 300, 20_000])
def test_spaced_ranks_match_with_and_without_sort(n_rows):
    rng = np.random.default_rng(0)
    X = np.c_[
        rng.normal(size=(n_rows, 6)),
        rng.lognormal(0, 3, (n_rows, 3)),
        make_edge_case_columns(n_rows),
    ]
    X[:, 0], X[::5, 1], X[0, 2] = X[:, 0].round(2), np.nan, 1e9
    X[1, 3] = np.nextafter(X[0, 3], np.inf)
    order = np.arange(n_rows, dtype=np.int32)
    keys = unpack_ranks(rank_dense_table(make_table(X), order, True, 1))[1]
    # Sparse columns are always sorted.
    entries = rank_sparse_table(make_table(scipy.sparse.csr_array(X)), order, True, 1).by_column
    np.testing.assert_array_equal(keys.T[X.T != 0], entries.keys[: entries.starts[-1]])


def test_categorical_ranks_are_codes_plus_one():
    X = np.array([[70_000.0], [np.nan], [3]])
    for copy in unpack_ranks(
        rank_dense_table(make_table(X, [0]), np.arange(3, dtype=np.int32), False, 1)
    ):
        assert copy[:, 0].tolist() == [70_001, 0, 4]


@pytest.mark.parametrize(("n_values", "width"), [(255, 1), (256, 2), (65_535, 2), (65_536, 3)])
def test_ranks_use_minimum_byte_width(n_values, width):
    X = np.sqrt(np.arange(n_values))[:, None]
    ranks = rank_dense_table(make_table(X), np.arange(n_values, dtype=np.int32), False, 1)
    assert ranks.row_rank_bytes == ranks.column_rank_bytes[0] == width
    for copy in unpack_ranks(ranks):
        np.testing.assert_array_equal(copy[:, 0], np.arange(n_values) + 1)
