"""Compare forests grown on partitions with local ones, on skewed and empty partitions."""

from argparse import Namespace

import dask
import dask.dataframe as dd
import numpy as np

import bagwood
import bagwood.dask
from harness import report
from harness.data import BenchmarkData, load_dataset
from harness.workers import start_workers

N_PARTITIONS, N_BUCKETS = 8, 8


def run(options: Namespace) -> None:
    """Print one table."""
    splits, trees = options.splits or 3, options.trees or 100
    report.print_table_header(
        "Partitions",
        f"Test accuracy in points, less a local random forest's; {trees} trees, {splits} splits. "
        "The rows are sorted by label, so that the rarest class lies in one partition. The last "
        "rows get a category of their own, and two partitions are empty. Target: within 0.3.",
        ["Data", "Local", "Default buckets", f"At least {N_BUCKETS}", "Out-of-bag less test"],
    )
    with start_workers(options.threads):
        for name in options.sets or ["covertype", "letters", "flights"]:
            data = load_dataset(options.data, name)
            scores = 100 * np.array(
                [_compute_scores(*data.split(k), trees, k) for k in range(splits)]
            )
            local, default_buckets, many_buckets, out_of_bag = scores.T
            differences = map(
                report.Estimate.mean,
                (default_buckets - local, many_buckets - local, out_of_bag - many_buckets),
            )
            report.print_row(
                name, f"{local.mean():.2f}", *(f"{difference:+.2f}" for difference in differences)
            )


def _compute_scores(
    train: BenchmarkData, test: BenchmarkData, trees: int, seed: int
) -> tuple[float, ...]:
    train = train.take(np.argsort(train.y, kind="stable"))
    table = train.X.assign(target=train.y).reset_index(drop=True)
    for name in table.select_dtypes(exclude="number").columns[:1]:
        table.loc[len(table) - 20 :, name] = "only here"
    partitions = [table.iloc[rows] for rows in np.array_split(range(len(table)), N_PARTITIONS)]
    partitions = [table[:0], *partitions[:3], table[:0], *partitions[3:]]
    frame = dd.from_delayed(list(map(dask.delayed, partitions)), table[:0], verify_meta=False)
    model = bagwood.RandomForestClassifier(trees, oob_score=True, random_state=seed)
    scores = [model.fit(table.drop(columns="target"), train.y).score(test.X, test.y)]
    for rows in (None, len(table) // N_BUCKETS):
        bagwood.dask.fit(model, frame.drop(columns="target"), frame["target"], bucket_rows=rows)
        scores.append(model.score(test.X, test.y))
    return *scores, model.oob_score_
