"""Fuse the two halves of a table's columns, and compare that with each half alone."""

from argparse import Namespace
from collections import defaultdict

import numpy as np

import bagwood
from harness import report
from harness.data import BenchmarkData, load_dataset

HALVES = ("First half", "Second half")
MAX_NOISE_WEIGHT = 0.05
MISSING_FRACTION = 0.3


def run(options: Namespace) -> None:
    """Print a column of scores for each set, and then the weights."""
    names, splits = options.sets or ["magic"], options.splits or 5
    trials = {
        name: _run_trials(options, load_dataset(options.data, name), splits) for name in names
    }
    report.print_table_header(
        "Fusion: test scores",
        f"100 x accuracy or R², ± its standard error over {splits} 80/20 splits, with "
        f"{options.trees or 100} trees for each source. Noise is a third source of five normal "
        f"columns. With gaps, each half is missing from a random {MISSING_FRACTION:.0%} of all "
        "rows.",
        ["Model", *names],
    )
    for model in trials[names[0]][0]:
        means = (report.Estimate.mean(scores[model]) for scores, _ in trials.values())
        report.print_row(model, *(f"{mean:.2f}" for mean in means))
    report.print_table_header(
        "Fusion: weights and targets",
        f"Targets: a gain over the better half, and at most {MAX_NOISE_WEIGHT} for the noise.",
        ["Data", *HALVES, "Noise", "Noise, at most", "Verdict", "Gain", "Verdict"],
    )
    for name, (scores, weights) in trials.items():
        better = max((scores[half] for half in HALVES), key=np.mean)
        gain = report.Estimate.mean(np.subtract(scores["Weights"], better))
        max_noise_weight = weights[:, -1].max()
        report.print_row(
            name,
            *(f"{weight:.3f}" for weight in (*weights.mean(axis=0), max_noise_weight)),
            report.format_verdict(max_noise_weight, high=MAX_NOISE_WEIGHT),
            f"{gain:+.2f}",
            report.format_verdict(gain.value, low=0),
        )


def _run_trials(
    options: Namespace, data: BenchmarkData, splits: int
) -> tuple[dict[str, list], np.ndarray]:
    """Return each model's scores, and the source weights with a noise source, for each split."""
    rng, columns = np.random.default_rng(0), list(data.X)
    halves = dict(zip(HALVES, map(list, np.array_split(columns, 2)), strict=True))
    noise = {f"noise {number}": rng.normal(size=len(data)) for number in range(5)}
    X_full, X_missing = data.X.assign(**noise), data.X.copy()
    for half in halves.values():
        X_missing[half] = X_missing[half].mask(
            np.repeat(rng.random((len(data), 1)) < MISSING_FRACTION, len(half), 1)
        )
    with_noise = halves | {"Noise": list(noise)}
    models = {
        **{
            half: (X_full, {half: half_columns}, "average") for half, half_columns in halves.items()
        },
        "Average": (X_full, halves, "average"),
        "Weights": (X_full, halves, "weights"),
        "Average, with noise": (X_full, with_noise, "average"),
        "Weights, with noise": (X_full, with_noise, "weights"),
        "Weights, with gaps": (X_missing, halves, "weights"),
        "One forest on both halves": (X_full, {"all": columns}, "average"),
        "One forest, with gaps": (X_missing, {"all": columns}, "average"),
    }
    fusion_class = bagwood.FusionClassifier if data.classifies else bagwood.FusionRegressor
    size = {"n_estimators": options.trees or 100, "n_jobs": options.threads}
    scores, weights = defaultdict(list), []
    for title, (X, sources, fusion) in models.items():
        for seed in range(splits):
            train, test = BenchmarkData(X, data.y).split(seed)
            is_tested = title == "Weights"
            model = fusion_class(
                sources, fusion=fusion, oob_score=is_tested, random_state=seed, **size
            ).fit(train.X, train.y)
            scores[title].append(100 * model.score(test.X, test.y))
            if is_tested:
                scores["Its `oob_score_`"].append(100 * model.oob_score_)
            if title == "Weights, with noise":
                weights.append(list(model.weights_.values()))
    return scores, np.array(weights)
