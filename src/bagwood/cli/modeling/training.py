"""Create the estimator that the options specify, and time its fit."""

import ast
import contextlib
import difflib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import bagwood
from bagwood.cli.common.messages import (
    UserError,
    format_count,
    quote_text,
    translate_library_errors,
)
from bagwood.cli.common.options import ModelOptions, Task, TreeOptions
from bagwood.cli.common.reporter import Reporter, should_show_progress
from bagwood.compile_status import get_compile_seconds
lazy from bagwood.estimators.bagging.named_learners import create_named_learner

_FORESTS = {
    "random-forest": "RandomForest",
    "extra-trees": "ExtraTrees",
    "quantile-forest": "RandomForestQuantile",
}
_FIXED_PARAMETERS = ("oob_score", "estimator", "warm_start")


def make_estimator(options: ModelOptions, task: Task) -> Any:
    is_classification = task == "classification"
    class_suffix = "Classifier" if is_classification else "Regressor"
    try:
        if options.model in _FORESTS:
            return getattr(bagwood, _FORESTS[options.model] + class_suffix)(oob_score=True)
        create_named_learner(options.model, is_classification)
    except AttributeError, ValueError:
        raise UserError(
            f"--model {options.model} can't do {task}. Choose another model, or pass --task."
        ) from None
    return getattr(bagwood, f"Bagging{class_suffix}")(options.model, oob_score=True)


def _parse_setting(setting: str, estimator: Any) -> tuple[str, Any]:
    """Parse a `--set NAME=VALUE` argument. A value that is no Python literal stays a string."""
    name, equals, text = setting.partition("=")
    name = name.strip().replace("-", "_")
    parameter_names = sorted(set(estimator.get_params()) - set(_FIXED_PARAMETERS))
    if not equals or name not in parameter_names:
        suggestions = difflib.get_close_matches(name, parameter_names) or parameter_names
        raise UserError(
            f"Invalid --set argument {quote_text(setting)}. Expected NAME=VALUE, where NAME is "
            f"one of: {', '.join(suggestions)}."
        )
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError, TypeError:
        return name, text


@dataclass
class _Timing:
    seconds: float = 0.0


@contextlib.contextmanager
def _time_without_compiling(client: Any) -> Iterator[_Timing]:
    """Time the block, less the compile time of this process and of the slowest Dask worker."""
    timing = _Timing()
    workers_before = client.run(get_compile_seconds) if client else {}
    start_time = time.perf_counter() - get_compile_seconds()
    yield timing
    seconds = time.perf_counter() - get_compile_seconds() - start_time
    workers_after = client.run(get_compile_seconds) if client else {}
    delays = [total - workers_before.get(worker, 0) for worker, total in workers_after.items()]
    timing.seconds = max(seconds - max(delays, default=0), 0.0)


@contextlib.contextmanager
def configure_and_time_fit(
    estimator: Any, model_name: str, options: TreeOptions, reporter: Reporter, client: Any = None
) -> Iterator[Any]:
    """Yield `estimator` with `options` applied, for the block to fit; then report the fit time."""
    estimator.set_params(
        n_estimators=options.trees,
        random_state=options.seed,
        n_jobs=options.jobs,
        verbose=int(should_show_progress()),
    )
    estimator.set_params(**dict(_parse_setting(setting, estimator) for setting in options.set))
    with _time_without_compiling(client) as timing, translate_library_errors():
        yield estimator
    is_bagged = type(estimator).__name__.startswith("Bag")
    size_text = format_count(len(estimator), "member" if is_bagged else "tree")
    settings = ", ".join(
        [f"bagged {model_name}" if is_bagged else model_name, size_text, *options.set]
    )
    reporter.print_status(
        "Model",
        f"{settings}, seed {options.seed}, fitted in {timing.seconds:.2f} s",
        model=model_name,
        trees=len(estimator),
        seconds=timing.seconds,
    )
    estimator.set_params(verbose=0)
