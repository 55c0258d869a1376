"""Repeat table 2 of Breiman, "Bagging Predictors", Machine Learning 24 (1996)."""

from argparse import Namespace

import sklearn.ensemble

import bagwood
from harness import report
from harness.data import load_dataset

# Error in percent, from a transcription of the table.
PUBLISHED = {"breast_cancer": 3.7, "ionosphere": 7.9, "diabetes": 23.9, "glass": 23.6}


def run(options: Namespace) -> None:
    """Print the bagged errors beside the published ones."""
    size, splits = options.trees or 50, options.splits or 100
    report.print_table_header(
        "Breiman 1996, table 2",
        f"Error in percent ± standard error. A vote of {size} unpruned trees, on {splits} random "
        "90/10 splits, with missing values left in. Target: within 2 points of the paper.",
        ["Data", "Paper", "bagwood", "scikit-learn", "Verdict"],
    )
    models = (
        bagwood.BaggingClassifier("cart", size, voting="hard", n_jobs=options.threads),
        sklearn.ensemble.BaggingClassifier(None, size),
    )
    for name, published in PUBLISHED.items():
        data = load_dataset(options.data, name).numeric(impute=False)
        errors = [[], []]
        for seed in range(splits):
            train, test = data.split(seed, test_share=0.1)
            for model, model_errors in zip(models, errors, strict=True):
                model.set_params(random_state=seed).fit(train.X, train.y)
                model_errors.append(100 * (1 - model.score(test.X, test.y)))
        bagwood_result, peer_result = map(report.Estimate.mean, errors)
        verdict = report.format_verdict(abs(bagwood_result.value - published), high=2)
        report.print_row(name, published, f"{bagwood_result:.1f}", f"{peer_result:.1f}", verdict)
