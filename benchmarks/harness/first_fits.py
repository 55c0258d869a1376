"""The process that `startup` times: `python first_fits.py LIBRARY` prints its seconds as JSON."""

import json
import sys
import time
from importlib import import_module

# The estimator, its parameters, and the table's row and column counts.
FITS = [
    ("RandomForestClassifier", {"oob_score": True}, 2_000, 10),
    ("RandomForestRegressor", {}, 2_000, 10),
    ("RandomForestClassifier", {"criterion": "entropy"}, 2_000, 10),
    ("RandomForestClassifier", {}, 1_000, 100),
    ("RandomForestClassifier", {"max_leaf_nodes": 50}, 2_000, 10),
    ("ExtraTreesClassifier", {}, 2_000, 10),
    ("BaggingClassifier", {}, 2_000, 10),
    ("IsolationForest", {}, 2_000, 10),
]


def measure_fits(library: str, thread_count: int) -> dict[str, float]:
    """Return the seconds spent importing, fitting and predicting, and compiling."""
    # Nothing else loads first, so that the library pays for all that it imports.
    start_time = time.perf_counter()
    module = import_module("bagwood" if library == "bagwood" else "sklearn.ensemble")
    models = [getattr(module, name)(**parameters) for name, parameters, *_ in FITS]
    import_end_time = time.perf_counter()
    rng = import_module("numpy").random.default_rng(0)
    for model, (name, _, row_count, column_count) in zip(models, FITS, strict=True):
        X = rng.normal(size=(row_count, column_count))
        y = X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=row_count)
        model.set_params(n_jobs=thread_count, random_state=0)
        model.fit(X, y if name.endswith("Regressor") else y > 0).predict(X)
    status = sys.modules.get("bagwood.compile_status")
    return {
        "import": import_end_time - start_time,
        "fits": time.perf_counter() - import_end_time,
        "compile": status.get_compile_seconds() if status else 0,
    }


if __name__ == "__main__":
    print(json.dumps(measure_fits(sys.argv[1], int(sys.argv[2]))))
