"""Compare the model file's size and load time with a pickle of scikit-learn's forest."""

import pickle
import tempfile
from argparse import Namespace
from pathlib import Path

import sklearn.ensemble

import bagwood
from harness import report
from harness.data import TREE_COUNTS, BenchmarkData, get_tree_count, load_dataset
from harness.timing import measure_interleaved

FORESTS = {"random": "RandomForest", "extra": "ExtraTrees"}


def run(options: Namespace) -> None:
    """Print one table."""
    report.print_table_header(
        "Model file",
        "Full trees, on four fifths of the rows as float64. Both files are in the page cache. "
        "Targets: a quarter of the pickle's size, and twice its time to load.",
        ["Data", "Forest", "Trees", "MB", "Of the pickle's", "Load, ms", "Of the pickle's"],
    )
    for name in options.sets or TREE_COUNTS:
        train, _ = load_dataset(options.data, name).numeric().split(0)
        trees = options.trees or get_tree_count(name)
        for forest in options.forests:
            class_name = FORESTS[forest] + ("Classifier" if train.classifies else "Regressor")
            parameters = {"n_estimators": trees, "n_jobs": options.threads, "random_state": 0}
            with tempfile.TemporaryDirectory() as directory:
                report.print_row(
                    name,
                    forest,
                    trees,
                    *_measure_files(class_name, parameters, train, Path(directory)),
                )


def _measure_files(
    class_name: str, parameters: dict, train: BenchmarkData, directory: Path
) -> list[str]:
    bagwood_path, peer_path = directory / "own", directory / "peer"
    bagwood.save(getattr(bagwood, class_name)(**parameters).fit(train.X, train.y), bagwood_path)
    with peer_path.open("wb") as file:
        model = getattr(sklearn.ensemble, class_name)(**parameters).fit(train.X, train.y)
        pickle.dump(model, file, pickle.HIGHEST_PROTOCOL)
    del model

    def unpickle() -> object:
        with peer_path.open("rb") as file:
            return pickle.load(file)

    seconds, peer_seconds = measure_interleaved(lambda: bagwood.load(bagwood_path), unpickle)
    size, peer_size = bagwood_path.stat().st_size, peer_path.stat().st_size
    figures = size / 1e6, size / peer_size, 1e3 * seconds, seconds / peer_seconds
    return [f"{figure:.2f}" for figure in figures]
