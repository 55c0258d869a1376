"""Measure bagwood and print Markdown tables. Sets up its own environment on the first run."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from harness import environment

SUBJECTS = {
    "race": "fit time, predict time, memory and score against the peers",
    "sweep": "the same over inputs, shapes and options, each one change from an ordinary case",
    "calls": "every other estimator and inspection function, through each kind of input",
    "latency": "the time to predict one row and small batches, against the peers",
    "scaling": "more threads, more rows, serial work and very deep trees",
    "accuracy": "test scores against scikit-learn on paired splits",
    "signals": "bucket search against exact search on steps, tails and rare classes",
    "categories": "string columns against ordinal codes",
    "frames": "the fit time of raw frames, missing values and each option",
    "breiman": "table 2 of Breiman 2001",
    "breiman_bagging": "table 2 of Breiman 1996",
    "oob": "out-of-bag error against test error",
    "kinds": "single trees, the embedding, sparse input, outputs and criteria against scikit-learn",
    "wide": "the memory and time of a fit on a very large sparse matrix",
    "isolation": "the isolation forest's AUC against the paper, and speed against its peers",
    "c45": "C4.5's error, size and speed against Weka's J48",
    "bagging": "bagging over each kind of learner against scikit-learn's",
    "fusion": "fused sources against each alone, with noise and with missing values",
    "importance": "out-of-bag importance on Strobl's designs, NoiseFilter, and speed",
    "uncertainty": "the coverage and size of intervals and sets, and n_estimators='auto'",
    "quantiles": "the quantile forest's speed and pinball loss against quantile-forest",
    "explanations": "SHAP against shap and woodelf, and the time of proximity",
    "model_file": "the size of saved models and the time to load them, beside pickles",
    "exports": "whether ONNX Runtime, Treelite and scikit-learn predict what bagwood does",
    "command": "bagwood fit on a CSV file against a pandas and scikit-learn script",
    "partitions": "the accuracy of forests on Dask partitions, beside local ones",
    "cluster": "the speed of two Dask workers against two threads and scikit-learn",
    "beyond_memory": "time and memory on a Parquet set of twice the workers' memory",
    "startup": "eight small fits in a new process, against scikit-learn",
}
SYNTHETIC_SUBJECTS = {"beyond_memory", "calls", "cluster", "scaling", "signals", "startup", "wide"}
CHOICES = {
    "--forests": ["random", "extra"],
    "--dtypes": ["float32", "float64"],
    "--libraries": ["scikit-learn", "sklearnex", "fastforest", "ydf", "treelite", "bagwood"],
}


def parse_positive_integer(text: str) -> int:
    """Parse a positive integer."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    """Read and check the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="subjects:\n" + "\n".join(f"  {name:17}{job}" for name, job in SUBJECTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("subjects", nargs="*", metavar="SUBJECT", default=["race"], help="default: race")
    add("--data", type=Path, metavar="DIR", help="holds SET.parquet, each with a `target` column")
    add("--sets", nargs="+", metavar="SET", help="instead of the subject's own data sets")
    add("--cells", nargs="+", metavar="NAME", help="for sweep (default: all)")
    add("--calls", nargs="+", metavar="NAME", help="for calls (default: all)")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios of race and sweep there")
    add("--learners", nargs="+", metavar="NAME", help="for bagging (default: all)")
    add("--threads", type=parse_positive_integer, help="for every library (default: every core)")
    add("--trees", type=parse_positive_integer, help="instead of the subject's own tree counts")
    add(
        "--splits",
        type=parse_positive_integer,
        help="instead of the subject's own number of splits or seeds",
    )
    add(
        "--rows",
        type=parse_positive_integer,
        help="instead of the subject's own size of synthetic data",
    )
    for flag, choices in CHOICES.items():
        add(flag, nargs="+", choices=choices, default=choices, help="default: all")
    options = parser.parse_intermixed_args()

    if unknown := set(options.subjects) - set(SUBJECTS):
        parser.error(f"no subject {', '.join(sorted(unknown))}; choose from {', '.join(SUBJECTS)}")
    if options.chart and not {"race", "sweep"} & set(options.subjects):
        parser.error("--chart needs the subject race or sweep")
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: directory {options.chart.parent} does not exist")
    if set(options.subjects) - SYNTHETIC_SUBJECTS:
        if not options.data or not options.data.is_dir():
            parser.error("--data must name the directory of Parquet files")
        for name in options.sets or []:
            if not (options.data / f"{name}.parquet").is_file():
                parser.error(f"{options.data} has no {name}.parquet")
    return options


def main() -> None:
    """Enter the environment, then run each subject."""
    options = parse_options()
    environment.activate_environment()
    options.threads = options.threads or os.process_cpu_count()
    for pool in ("RAYON", "OMP", "OPENBLAS"):  # They read these as they load.
        os.environ[f"{pool}_NUM_THREADS"] = str(options.threads)
    importlib.import_module("harness.report").machine(options.threads)
    standings = {}
    for subject in options.subjects:
        standings |= importlib.import_module(f"subjects.{subject}").run(options) or {}
    if options.chart:
        importlib.import_module("harness.chart").draw(standings, options.chart)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
