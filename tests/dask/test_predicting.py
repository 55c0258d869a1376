import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest

import bagwood
import bagwood.dask


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("RandomForestClassifier", "predict", {}),
        ("RandomForestClassifier", "predict_proba", {}),
        ("RandomForestClassifier", "predict_set", {"coverage": 0.99}),
        ("BaggingRegressor", "predict", {}),
        ("RandomForestRegressor", "predict_interval", {}),
        ("RandomForestQuantileRegressor", "predict", {"quantiles": [0.1, 0.9]}),
        ("IsolationForest", "predict", {}),
        ("IsolationForest", "score_samples", {}),
        ("RandomTreesEmbedding", "transform", {}),
    ],
)
def test_dask_predictions_match_local_predictions(client, shop, name, method, options):
    X, y = shop[0][["size", "noise"]].set_axis([0, 1], axis=1), shop[2 if "Class" in name else 1]
    model = getattr(bagwood, name)(n_estimators=30, random_state=0)
    model.set_params(**{"oob_score": True} if hasattr(model, "oob_score") else {}).fit(X, y)
    expected, frame = getattr(model, method)(X, **options), dd.from_pandas(X, npartitions=3)
    chunks = (1000, 0, 3000), (1, 1)
    for table in da.from_array(X.to_numpy(), chunks), frame:
        lazy = bagwood.dask.predict(model, table, method=method, **options)
        actual = lazy.compute()
        assert np.ndim(actual) == lazy.ndim
        if method == "transform":
            assert (actual != expected).nnz == 0
        else:
            assert np.asarray(actual).tolist() == expected.tolist()


def test_predict_is_lazy_and_preserves_frame_index(client, shop, tmp_path):
    X, label = shop[0].set_axis(range(100, 4100)), shop[2]
    model = bagwood.RandomForestClassifier(3).fit(X, label)
    broken = dd.from_delayed([dask.delayed(divmod)(1, 0)], X.iloc[:0])
    assert list(bagwood.dask.predict_proba(model, broken).columns) == model.classes_.tolist()
    frame = dd.from_pandas(X, npartitions=4)
    frame.assign(guess=bagwood.dask.predict(model, frame)).to_parquet(tmp_path)
    actual = dd.read_parquet(tmp_path).compute()
    assert actual["guess"].tolist() == model.predict(X).tolist()
    assert actual.index.tolist() == X.index.tolist()


def test_task_graph_contains_model_once(shop):
    X = shop[0][["size"]].to_numpy()
    model = bagwood.RandomForestRegressor(2).fit(X, shop[1])
    graph = bagwood.dask.predict(model, da.from_array(X, 100)).dask
    assert sum(str(key).startswith("bagwood-") for key in graph) == 1
