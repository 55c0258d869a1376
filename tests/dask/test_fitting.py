import itertools
import os
import re
import signal
import socket
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import bagwood
import bagwood.dask
from bagwood import (
    BaggingClassifier,
    BaggingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from bagwood.dask import cluster, forests
from bagwood.inspection import oob_curve, oob_importance, shap_values


def partition_tables(*tables, edges=(0, 700, 700, 1500, 3000, 4000)):
    """Return `tables` as Dask collections split at `edges`. By default one partition is empty."""
    row_ranges = list(itertools.pairwise(edges))
    return [
        dd.from_delayed(
            [dask.delayed(table.iloc[start:stop]) for start, stop in row_ranges],
            table.iloc[:0],
            verify_meta=False,
        )
        for table in tables
    ]


def fit_on_dask(model, X, y=None, **options):
    return bagwood.dask.fit(model.set_params(random_state=0), X, y, **options)


def save_to_bytes(model, path):
    bagwood.save(model, path)
    return path.read_bytes()


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(25, oob_score=True),
        RandomForestRegressor("auto", max_depth=3),
        bagwood.ExtraTreesRegressor(25, oob_score=True),
        BaggingClassifier(n_estimators=5),
        BaggingRegressor("ridge"),
        bagwood.IsolationForest(),
    ],
)
def test_in_memory_fit_is_identical_to_local_fit(client, shop, model, tmp_path):
    X, y = shop[0], shop[2 if hasattr(model, "predict_proba") else 1]
    weights = np.arange(4000) % 3
    local = clone(model).set_params(random_state=0).fit(X, y, sample_weight=weights)
    assert save_to_bytes(
        fit_on_dask(model, X, y, sample_weight=weights), tmp_path / "a"
    ) == save_to_bytes(local, tmp_path / "b")


def test_members_are_distributed_over_all_workers(client, shop):
    class Witness(LinearDiscriminantAnalysis):
        def fit(self, X, y):
            self.process_ = os.getpid()
            return super().fit(X, y)

    X, y = shop[0][["size"]], shop[2] == "low"
    model = fit_on_dask(BaggingClassifier(Witness(), 4), X, y)
    assert model.predict_proba(X).tolist() == clone(model).fit(X, y).predict_proba(X).tolist()
    assert {member.process_ for member in model} == set(client.run(os.getpid).values())


@pytest.mark.parametrize("kind", ["RandomForest", "ExtraTrees"])
@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
def test_partitioned_forest_matches_local_score_and_api(client, shop, kind, task, tmp_path):
    X, y = shop[0], shop[2 if task == "Classifier" else 1]
    model = getattr(bagwood, kind + task)(60, oob_score=True, random_state=0)
    local = clone(model).fit(X, y)
    fit_on_dask(model, *partition_tables(X, y), bucket_rows=1000)
    assert model.oob_score_ == pytest.approx(local.oob_score_, abs=0.02)
    assert model.score(X, y) > 0.98
    assert np.array_equal(getattr(model, "classes_", []), getattr(local, "classes_", []))
    assert oob_importance(model, X, y).ranking()[:2].tolist() == [0, 1]
    assert model.feature_importances_ == pytest.approx(local.feature_importances_, abs=0.05)
    bagwood.save(model, tmp_path / "model")
    values, loaded = shap_values(model, X[:20]), bagwood.load(tmp_path / "model")
    predictions = (loaded.predict_proba if task == "Classifier" else loaded.predict)(X[:20])
    np.testing.assert_allclose(values.sum(axis=1) + values.base_values, predictions, atol=1e-9)


def test_leaf_values_are_means_of_in_bag_rows(client, shop):
    X, y = shop[0], pd.concat([shop[1], shop[0]["size"]], axis=1, keys=["a", "b"])
    model = fit_on_dask(
        RandomForestRegressor(3, min_samples_leaf=4), *partition_tables(X, y), bucket_rows=400
    )
    leaves, predictions = model.apply(X), model.predict_members(X)
    for tree, in_bag_rows in enumerate(model.estimators_samples_):
        means = y.iloc[in_bag_rows].groupby(leaves[in_bag_rows, tree]).transform("mean")
        np.testing.assert_allclose(predictions[in_bag_rows, tree], means, atol=1e-12)
        assert np.unique(leaves[np.unique(in_bag_rows), tree], return_counts=True)[1].min() == 4
        assert len(in_bag_rows) == pytest.approx(4000, abs=250)


def test_oob_prediction_is_independent_of_row_target(client, shop):
    X, y = shop[:2]
    changed, model = y.copy(), RandomForestRegressor(40, oob_score=True)
    changed[1234] += 1000
    original_oob, changed_oob = (
        fit_on_dask(model, *partition_tables(X, target), bucket_rows=1000).oob_prediction_
        for target in (y, changed)
    )
    assert (original_oob[1234] == changed_oob[1234], (original_oob == changed_oob).all()) == (
        True,
        False,
    )
    assert oob_curve(model, X, changed).errors[-1] == pytest.approx(
        np.mean((changed_oob - changed) ** 2)
    )


@pytest.mark.parametrize(
    ("limit", "holds"),
    [
        ({"max_depth": 2}, lambda tree: tree.get_depth() == 2),
        ({"max_depth": 7}, lambda tree: tree.get_depth() == 7),
        ({"max_leaf_nodes": 30}, lambda tree: tree.get_n_leaves() == 30),
        ({"min_samples_leaf": 0.15}, lambda tree: 600 <= tree.tree_.n_node_samples.min() < 1300),
        (
            {"min_weight_fraction_leaf": 0.02},
            lambda tree: 75 < tree.tree_.weighted_n_node_samples.min() < 130,
        ),
        ({"ccp_alpha": 0.05}, lambda tree: 4 < tree.get_n_leaves() < 40),
        ({"max_samples": 4}, lambda tree: tree.get_n_leaves() < 12),
    ],
)
def test_size_limits_apply_to_entire_tree(client, shop, limit, holds):
    model = fit_on_dask(
        RandomForestRegressor(2, **limit), *partition_tables(*shop[:2]), bucket_rows=400
    )
    assert all(map(holds, model))


def test_model_is_independent_of_partitioning(client, shop):
    X, y = shop[0][["size", "noise"]].to_numpy(), shop[2].to_numpy(str)
    model = RandomForestClassifier(3, class_weight="balanced")
    expected = fit_on_dask(model, da.from_array(X, (4000, 2)), y).predict_proba(X)
    blocks = da.from_array(X, (900, 2)).map_blocks(scipy.sparse.csr_matrix)
    for table in da.from_array(X, (333, 1)), blocks:
        assert (
            fit_on_dask(model, table, da.from_array(y, 1500)).predict_proba(X).tolist()
            == expected.tolist()
        )


def test_pure_region_is_split_into_buckets(client, shop, monkeypatch):
    top_tree_groups, grow = [], forests._grow_tree_groups
    monkeypatch.setattr(
        forests,
        "_grow_tree_groups",
        lambda *arguments: top_tree_groups.extend(arguments[2]) or grow(*arguments),
    )
    X, y = shop[0][["size", "noise"]], shop[2] == "top"
    model = fit_on_dask(RandomForestClassifier(2), *partition_tables(X, y), bucket_rows=500)
    for group in top_tree_groups:
        assert np.bincount(group.top_tree.assign_buckets(model._read(X)[1])).max() < 750


@pytest.mark.parametrize("n_rows", [1, 3])
def test_tiny_table_is_fitted_without_client(shop, n_rows):
    X, y = shop[0][:n_rows], pd.Series([7.0] * n_rows)
    assert (
        fit_on_dask(RandomForestRegressor(2), *partition_tables(X, y)).predict(X).tolist()
        == y.tolist()
    )


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB")
@pytest.mark.parametrize("learner", ["cart", "softmax", "knn", "id3", LinearDiscriminantAnalysis()])
def test_bagging_samples_across_partitions(client, shop, learner, tmp_path):
    X, y = shop[0][["size", "shelf"] if isinstance(learner, str) else ["size"]], shop[2]
    model = BaggingClassifier(learner, 12, max_samples=200, oob_score=True, random_state=0)
    local = clone(model).fit(X, y)
    fit_on_dask(model, *partition_tables(X, y))
    assert model.classes_.tolist() == local.classes_.tolist()
    assert model.oob_score_ == pytest.approx(local.oob_score_, abs=0.03)
    assert 1 - oob_curve(model, X, y).errors[-1] == pytest.approx(model.oob_score_, abs=1e-3)
    assert 0 < oob_importance(model, X, y).importances_mean[0] < 1
    if isinstance(learner, str):
        bagwood.save(model, tmp_path / "model")
        assert bagwood.load(tmp_path / "model").predict(X).tolist() == model.predict(X).tolist()


def test_bagging_warns_if_bucket_rows_limits_sample(client, shop):
    with pytest.warns(UserWarning, match="each draws about 300"):
        model = fit_on_dask(
            BaggingRegressor("linear", 3), *partition_tables(*shop[:2]), bucket_rows=300
        )
    assert [len(rows) for rows in model.estimators_samples_] == pytest.approx([300] * 3, abs=60)
    assert model.score(*shop[:2]) > 0.85


def test_unsupervised_models_sample_all_partitions(client, shop, monkeypatch):
    monkeypatch.setattr(bagwood.dask.fitting, "_MIN_SAMPLE_ROWS", 1500)
    X = shop[0][["size", "shelf"]]
    forest = fit_on_dask(bagwood.IsolationForest(contamination=0.1), *partition_tables(X))
    assert (forest.predict(X) == -1).mean() == pytest.approx(0.1, abs=0.025)
    assert np.corrcoef(forest.anomaly_score(X), clone(forest).fit(X).anomaly_score(X))[0, 1] > 0.9
    code = fit_on_dask(bagwood.RandomTreesEmbedding(5), *partition_tables(X)).transform(X)
    assert (code.sum(axis=1) == 5).all()


def test_killed_worker_does_not_change_model(client, shop, tmp_path):
    def grow_or_kill_worker(*arguments, marker_path=tmp_path / "killed"):
        if arguments[-1] > 1 and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return forests._grow_bucket(*arguments)  # Not patched in the worker.

    model, data = RandomForestRegressor(4), partition_tables(*shop[:2])
    expected = save_to_bytes(fit_on_dask(model, *data, bucket_rows=1000), tmp_path / "a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forests, "_grow_bucket", grow_or_kill_worker)
        assert (
            save_to_bytes(fit_on_dask(model, *data, bucket_rows=1000), tmp_path / "b") == expected
        )
    assert (tmp_path / "killed").exists()
    client.wait_for_workers(2)


def test_unreachable_scheduler_error_gives_address(shop, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"scheduler at '{address}'"):
            fit_on_dask(RandomForestRegressor(), *shop[:2], client=address)


def test_invalid_partition_is_reported_and_model_is_unchanged(client, shop, tmp_path):
    X, y = shop[:2]
    model = RandomForestRegressor(2).fit(X, y)
    before, (frame,) = model.predict(X), partition_tables(X.assign(y=y))
    frame.to_parquet(tmp_path, write_index=False)
    frame = dd.read_parquet(tmp_path)
    (tmp_path / "part.2.parquet").write_bytes(b"PAR1 cut short")
    for data, cause in [
        ((frame.drop(columns="y"), frame["y"]), "Partition 2 can't be used"),
        (
            partition_tables(X.assign(size=X["size"].mask(X.index == 2000, np.inf)), y),
            "Partition 3.*'size'.*infinity",
        ),
        (partition_tables(X, y.mask(y.index == 3500)), "Partition 4.*y contains NaN"),
        (
            (partition_tables(X)[0], partition_tables(y, edges=(0, 1, 2, 3, 4, 4000))[0]),
            "Partition .*rows there, but y has",
        ),
        ((partition_tables(X)[0], y[1:]), "inconsistent numbers of samples"),
    ]:
        with pytest.raises((OSError, ValueError), match=cause):
            bagwood.dask.fit(model, *data)
    assert model.predict(X).tolist() == before.tolist()


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (RandomForestRegressor("auto"), {}, "n_estimators can't be 'auto'"),
        (RandomForestRegressor(criterion="absolute_error"), {}, "criterion can't be"),
        (RandomForestRegressor(monotonic_cst=np.ones(4)), {}, "monotonic_cst can't be"),
        (RandomForestRegressor(), {"groups": range(4000)}, "takes no groups"),
        (RandomForestRegressor(max_depth=0), {}, "'max_depth' parameter"),
        (bagwood.RandomForestQuantileRegressor(), {}, "can't be fitted on partitions"),
        (LinearDiscriminantAnalysis(), {}, "one of bagwood's estimators"),
    ],
)
def test_unsupported_options_are_rejected_on_partitions(shop, model, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        bagwood.dask.fit(model, *partition_tables(*shop[:2]), **options)


@pytest.mark.parametrize("y", [[0.0, 0.0], [1.0, -1.0], [[1.0, 0.0], [2.0, 0.0]]])
def test_invalid_poisson_target_raises_same_error_as_local_fit(client, y):
    X, y, model = np.eye(2), np.array(y), RandomForestRegressor(2, criterion="poisson")
    with pytest.raises(ValueError, match="Poisson regression") as local:
        model.fit(X, y)
    with pytest.raises(ValueError, match=re.escape(str(local.value))):
        fit_on_dask(model, da.from_array(X, chunks=1), y)


def test_poisson_accepts_all_zero_partition(client, shop):
    y = pd.Series(np.arange(4000) // 3000)
    assert (
        fit_on_dask(
            RandomForestRegressor(2, criterion="poisson"), *partition_tables(shop[0], y)
        ).n_outputs_
        == 1
    )


def mock_paused_worker(client, monkeypatch, **task_counts):
    monkeypatch.setattr(cluster, "_STALL_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(cluster, "_POLL_INTERVAL_SECONDS", 1e-4)
    workers = list(cluster._get_workers(client).values())
    assert {worker["status"] for worker in workers} == {"running"}
    paused = workers[0] | {"status": "paused"}
    assert "task_counts" in paused["metrics"]
    paused["metrics"] = {"task_counts": task_counts}
    monkeypatch.setattr(cluster, "_get_workers", lambda client: {"tcp://here": paused})


@pytest.mark.parametrize(
    "wait",
    [
        lambda client: cluster.iter_completed(client, [cluster.make_delayed_call(time.sleep, 1)]),
        lambda client: cluster.compute_results(client, [cluster.make_delayed_call(time.sleep, 1)]),
        lambda client: cluster.DaskExecutor(client).map_members(lambda *_: time.sleep(1), (), 1),
    ],
)
def test_paused_worker_raises_memory_error_in_each_wait(client, monkeypatch, wait):
    mock_paused_worker(client, monkeypatch, ready=1)
    with pytest.raises(MemoryError, match="tcp://here"):
        list(wait(client))


def test_paused_worker_may_finish_running_task(client, monkeypatch):
    mock_paused_worker(client, monkeypatch, executing=1)
    assert cluster.compute_results(client, [cluster.make_delayed_call(time.sleep, 0.3)]) == [None]


@pytest.mark.parametrize("limit", [{"max_depth": 1}, {"max_leaf_nodes": 2}])
def test_single_split_tree_selects_best_split(client, shop, limit):
    X = shop[0][["size", "noise"]]
    y = 10.0 * (X["size"] > 1.3)
    assert (
        fit_on_dask(RandomForestRegressor(3, **limit), *partition_tables(X, y)).score(X, y) > 0.95
    )
