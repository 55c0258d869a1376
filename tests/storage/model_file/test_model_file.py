"""A round trip through `save` and `load` preserves a model."""

import contextlib
import datetime as dt
import decimal
import enum
import fractions
import gc
import json
import os
import pickle
import sys
import uuid
import zipfile
import zoneinfo
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sklearn
import sklearn.ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsRegressor

import bagwood
from bagwood.storage.model_file import FORMAT, load_with_notes
from bagwood.storage.model_file.codec.fields import IntegerField, ReadContext, Record, WriteContext
from bagwood.storage.model_file.codec.value_fields import ESTIMATOR
from bagwood.storage.model_file.records import bagging, fusion, samplers, schema
from bagwood.storage.model_file.records.estimators import MODEL
from model_fuzz import EditableModelFile, iterate_locations
from saved_cases import (
    CASES,
    FIXTURE_DIRECTORY,
    fit_case,
    get_dataset,
    list_inspection_calls,
    list_stable_calls,
    run_calls,
)

X, MIXED, Y_REGRESSION, Y_MULTICLASS = map(get_dataset, ("numbers", "mixed", "amount", "three"))
FIXTURE_PATHS = sorted(FIXTURE_DIRECTORY.glob("*/*.bagwood"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bagwood"


@pytest.fixture
def reload(path):
    def save_and_load(model, **options):
        bagwood.save(model, path)
        return bagwood.load(path, **options)

    return save_and_load


def make_forest(**parameters):
    return bagwood.RandomForestClassifier(**{"n_estimators": 3, "random_state": 0} | parameters)


def assert_models_equal(loaded, model, X):
    assert (type(loaded), repr(loaded)) == (type(model), repr(model))
    assert vars(loaded).keys() == vars(model).keys()
    np.testing.assert_equal(
        run_calls(list_stable_calls(loaded, X)), run_calls(list_stable_calls(model, X))
    )


@pytest.mark.parametrize("name", CASES)
def test_round_trip_preserves_outputs_and_attributes(name, reload, monkeypatch):
    monkeypatch.setitem(sys.modules, "skops.io", None)  # None of these needs it.
    model, case = fit_case(name), CASES[name]
    loaded = reload(model)
    assert_models_equal(loaded, model, get_dataset(case.X))
    np.testing.assert_equal(
        *(run_calls(list_inspection_calls(candidate, case)) for candidate in (loaded, model))
    )
    for attribute, value in vars(model).items():
        if attribute.endswith("_") and attribute not in ("estimators_", "importances_"):
            np.testing.assert_equal(getattr(loaded, attribute), value)


@pytest.mark.parametrize(
    "saved", FIXTURE_PATHS, ids=lambda saved: f"{saved.parent.name}/{saved.stem}"
)
def test_fixtures_of_every_format_reproduce_stored_outputs(saved):
    model, notes = load_with_notes(saved)
    actual = run_calls(list_stable_calls(model, get_dataset(CASES[saved.stem].X)))
    assert notes == {"case": saved.stem}
    for name, expected in json.loads(saved.with_suffix(".json").read_text()).items():
        if actual[name].dtype.kind == "f":  # BLAS rounds differently on other machines.
            np.testing.assert_allclose(actual[name], expected, rtol=1e-9, atol=1e-9, err_msg=name)
        else:
            assert actual[name].tolist() == expected, name


def test_every_estimator_and_record_type_has_a_fixture():
    assert set(MODEL.records) == {name for name in bagwood.__all__ if name[0].isupper()}
    current_documents = [
        EditableModelFile(saved).model
        for saved in FIXTURE_PATHS
        if saved.parent.name == f"format-{FORMAT}"
    ]
    tags = {
        parent[key] for parent, key in iterate_locations(current_documents, False) if key == "type"
    }
    unions = (
        ESTIMATOR,
        bagging._MEMBERS,
        schema.INPUT_CONVERTER,
        schema._ENCODER,
        samplers.ROW_SAMPLER,
        fusion._COMBINER,
    )
    missing_tags = {tag for union in unions for tag in union.records} - tags
    # LabelBinarizer never occurs in a union, so it has no tag. scikit-learn's trees share one
    # declaration.
    assert {tag for tag in missing_tags if "Tree" not in tag} == {"skops", "sklearn.LabelBinarizer"}


def test_no_record_leaves_out_a_field_of_its_class():
    """Otherwise `save` would silently drop a new field that has a default."""
    # The `make` function of these records sets each field.
    custom_built = {"Schema", "EncodingConverter", "FusionState", "LeafTargets"}
    omitted_fields = {
        f"{record_class.__name__}.{name}"
        for record in gc.get_objects()
        if type(record) is Record
        and getattr(record_class := record.kind, "__module__", "").startswith("bagwood.")
        and record_class.__name__ not in custom_built
        for name in getattr(record_class, "__match_args__", ())
        if name not in map(record.get_attribute_name, record.fields)
    }
    assert omitted_fields == set()


def test_record_maps_file_keys_to_attribute_names():
    fields = dict.fromkeys(("rows", "depth"), IntegerField())
    record = Record(SimpleNamespace, fields, attribute_names={"rows": "row_count"})
    value = SimpleNamespace(row_count=5, depth=2)
    data = record.write(value, WriteContext())
    assert data == {"rows": 5, "depth": 2}
    assert record.read(data, ReadContext({}.__getitem__, [])) == value


@pytest.mark.parametrize(
    "name", ["forest_classifier", "quantile_forest", "isolation_text", "bag_logistic_classifier"]
)
def test_loaded_model_supports_warm_start_and_second_round_trip(name, reload):
    case = CASES[name]
    data = get_dataset(case.X), get_dataset(case.y)
    model = case.make().set_params(warm_start=True, random_state=np.random.RandomState(1))
    if hasattr(model, "oob_score"):
        model.oob_score = False
    loaded = reload(model.fit(*data))
    for candidate in (model, loaded):
        candidate.set_params(n_estimators=5).fit(*data).set_params(random_state=None)
    assert_models_equal(reload(loaded), model, data[0])


@pytest.mark.parametrize(
    "name",
    [
        "extra_classifier",
        "quantile_forest",
        "isolation_categories",
        "bag_of_trees",
        "bag_svm_classifier",
    ],
)
def test_round_trip_preserves_merged_models_with_different_classes_and_categories(name, reload):
    model = clone(fit_case(name))
    if hasattr(model, "oob_score"):
        model.oob_score = False
    row_mask = (Y_MULTICLASS < 20) & (MIXED["colour"] != "red")
    X_subset = {column: values[row_mask] for column, values in MIXED.items()}
    merged = bagwood.merge(
        [clone(model).fit(X_subset, Y_MULTICLASS[row_mask]), model.fit(MIXED, Y_MULTICLASS)]
    )
    assert_models_equal(reload(merged), merged, MIXED)


def test_round_trip_preserves_trees_with_and_without_value_annotations(reload):
    merged = bagwood.merge(
        [
            fit_case("monotone"),
            clone(fit_case("monotone")).set_params(monotonic_cst=None).fit(X, Y_REGRESSION),
        ]
    )
    for loaded, member in zip(reload(merged), merged, strict=True):
        np.testing.assert_equal(loaded.tree_.value, member.tree_.value)
        np.testing.assert_equal(loaded.tree_.impurity, member.tree_.impurity)


def test_loaded_forest_accepts_members_of_another_forest(reload):
    model, other = (make_forest(random_state=seed).fit(MIXED, Y_MULTICLASS) for seed in (0, 1))
    loaded = reload(model)
    loaded.estimators_ += [reload(other[0])]
    model.estimators_ += [other[0]]
    assert_models_equal(reload(loaded), model, MIXED)


class MaxFeaturesOption(enum.StrEnum):
    SMALL = "sqrt"


DAYS = pd.date_range("2020-03-28", periods=3, tz="Europe/Paris")
LABELS = {
    "text": np.array(["", "naïve", "\ud800"]),
    "variable text": np.array(["a", "bb", "ccc"], "T"),
    "bytes": np.array([b"a", b"\xff", b"c"]),
    "object bytes": [b"a", b"\xff", b"c"],
    "booleans": np.array([True, False, True]),
    "int8": np.array([-128, 0, 127], np.int8),
    "uint64": np.array([0, 2**63, 2**64 - 1], np.uint64),
    "swapped": np.array([1, 2, 300], ">i4"),
    "halves": np.array([1, 2, 3], np.float16),
    "long floats": np.array([1, 2, 3], np.longdouble),
    "huge": [2**70, 2**70 + 1, -5],
    "decimals": [decimal.Decimal(k) for k in range(3)],
    "fractions": [fractions.Fraction(k) for k in range(3)],
    "ids": [uuid.UUID(int=k) for k in range(3)],
    "dates": [dt.date(2020, 1, k) for k in (1, 2, 3)],
    "times": [dt.time(k, 30) for k in range(3)],
    "zoned": [dt.datetime(2020, k, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")) for k in (1, 2, 3)],
    "spans": [dt.timedelta(days=-k, microseconds=1) for k in range(3)],
    "datetime64": DAYS.tz_localize(None).to_numpy(),
    "timestamps": DAYS,
    "timedeltas": list(DAYS - DAYS[0]),
    "intervals": pd.cut([1, 2, 3], 3),
    "periods": pd.period_range("2020", periods=3, freq="M"),
}


@pytest.mark.parametrize("name", LABELS)
def test_round_trip_preserves_label_types(name, reload, monkeypatch):
    monkeypatch.setitem(sys.modules, "skops.io", None)
    labels = LABELS[name]
    y = (
        [labels[index] for index in Y_MULTICLASS // 10]
        if isinstance(labels, list)
        else labels[Y_MULTICLASS // 10]
    )
    model = make_forest().fit(X, y)
    loaded = reload(model)
    assert list(map(repr, loaded.classes_)) == list(map(repr, model.classes_))
    assert loaded.score(X, y) == model.score(X, y)


def test_round_trip_preserves_parameter_types(reload):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(d=Y_MULTICLASS)
    model = make_forest(
        class_weight={np.int64(0): np.float32(2), 10: 1.5, 20: 1},
        max_depth=np.uint8(3),
        max_features=MaxFeaturesOption.SMALL,
        categorical_features=frame.columns[3:],
    ).fit(frame, Y_MULTICLASS)
    loaded = reload(model)
    assert repr((loaded.class_weight, loaded.max_depth)) == repr((model.class_weight, np.uint8(3)))
    np.testing.assert_equal(clone(loaded).fit(frame, Y_MULTICLASS).apply(frame), model.apply(frame))


def test_round_trip_preserves_unfitted_model(reload):
    model = bagwood.FusionRegressor({"a": range(2), "b": (2, 3)}, estimator=KNeighborsRegressor(2))
    assert vars(reload(model)).keys() == vars(model).keys()
    assert repr(reload(model)) == repr(model)


def test_save_stores_sklearn_metric_by_name_and_drops_other_callables(reload):
    y = get_dataset("two")
    assert reload(make_forest(oob_score=f1_score)).oob_score is f1_score
    model = make_forest(n_estimators=20, oob_score=lambda y_true, y_pred: 0.25).fit(X, y)
    with pytest.warns(UserWarning, match="saved as True"):
        loaded = reload(model)
    assert (loaded.oob_score, loaded.oob_score_) == (True, 0.25)


def test_round_trip_preserves_set_output_and_metadata_routing(reload):
    model = bagwood.RandomTreesEmbedding(2, sparse_output=False).set_output(transform="pandas")
    with sklearn.config_context(enable_metadata_routing=True):
        loaded = reload(model.set_fit_request(sample_weight="w").fit(X))
        assert loaded.get_metadata_routing().fit.requests == {"sample_weight": "w"}
    pd.testing.assert_frame_equal(loaded.transform(X), model.transform(X))


@pytest.mark.parametrize("written", [{"C": 4.0}, {"alpha": 0.25}])
def test_load_converts_logistic_penalty_between_sklearn_releases(written, path):
    bagwood.save(bagwood.BaggingClassifier(LogisticRegression()), path)
    contents = EditableModelFile(path)
    contents.model["parameters"]["estimator"]["parameters"] = written | {"bygone": 1}
    path.write_bytes(contents.to_bytes())
    with pytest.warns(UserWarning, match="has no .'bygone'."):
        learner = bagwood.load(path).estimator
    assert learner.C == 4 or learner.alpha == 0.25


def test_load_with_notes_returns_saved_notes(path):
    bagwood.save(make_forest(), path, notes={"target": "prix €", "types": [1, None, 0.5]})
    assert load_with_notes(path)[1] == {"target": "prix €", "types": [1, None, 0.5]}
    bagwood.save(make_forest(), path)
    assert load_with_notes(path)[1] == {}


def test_file_contains_only_json_and_npy_and_resaves_identically(path):
    bagwood.save(fit_case("forest_regressor"), path)
    first_bytes = path.read_bytes()
    with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
        assert (
            json.loads(archive.read("model.json"), parse_constant=pytest.fail)["type"]
            == "RandomForestRegressor"
        )
        assert arrays["float64"].dtype == np.float64
        assert {Path(name).suffix for name in archive.namelist()} == {".json", ".npy"}
    bagwood.save(bagwood.load(path), path)
    assert path.read_bytes() == first_bytes


@pytest.mark.parametrize("name", ["RandomForestRegressor", "RandomForestClassifier"])
@pytest.mark.parametrize("leaf", [1, 5])
def test_file_size_is_at_most_a_quarter_of_sklearn_pickle(name, leaf, path):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 8)), rng.normal(size=2000)
    model, sklearn_model = (
        getattr(library, name)(5, min_samples_leaf=leaf, random_state=0).fit(
            X, y if "Regr" in name else y > 0
        )
        for library in (bagwood, sklearn.ensemble)
    )
    bagwood.save(model, path)
    assert path.stat().st_size <= len(pickle.dumps(sklearn_model)) / 4


def test_unsupported_members_require_skops_and_trusted_types(path, monkeypatch):
    model = bagwood.BaggingClassifier(LinearDiscriminantAnalysis(), 3, random_state=0).fit(
        X, Y_MULTICLASS
    )
    bagwood.save(model, path)
    name = "sklearn.discriminant_analysis.LinearDiscriminantAnalysis"
    for trusted in ([name], [LinearDiscriminantAnalysis]):
        assert_models_equal(bagwood.load(path, trusted=trusted), model, X)
    with pytest.raises(TypeError, match="list of types"):
        bagwood.load(path, trusted=True)

    contents = EditableModelFile(path)
    contents.entries["bagwood.json"] = contents.entries["bagwood.json"].replace(
        name.encode(), b"a.B"
    )
    path.with_name("lying").write_bytes(contents.to_bytes())
    with pytest.raises(ValueError, match="types that it doesn't list"):
        bagwood.load(path.with_name("lying"), trusted=["a.B"])

    monkeypatch.setitem(sys.modules, "skops.io", None)
    with pytest.raises(ValueError, match=rf"trusted=\['{name}'\]"):
        bagwood.load(path)
    for attempt in (lambda: bagwood.load(path, trusted=[name]), lambda: bagwood.save(model, path)):
        with pytest.raises(ValueError, match=r"bagwood\[skops\]"):
            attempt()


class UserSubclass(bagwood.C45Classifier):
    pass


@pytest.mark.parametrize(
    ("model", "notes", "error", "cause"),
    [
        (LogisticRegression(), None, TypeError, "bagwood's own estimators"),
        (UserSubclass(), None, TypeError, "bagwood's own estimators"),
        (make_forest(), [], TypeError, "must be a dict"),
        (make_forest(), {"when": dt.date.min}, TypeError, "not JSON serializable"),
        (make_forest(max_depth=-1), None, ValueError, "would not load again.*max_depth"),
        (
            bagwood.BaggingClassifier(CalibratedClassifierCV(make_forest())),
            None,
            TypeError,
            "is inside",
        ),
        (
            bagwood.BaggingRegressor(KNeighborsRegressor(weights=lambda d: d)),
            None,
            ValueError,
            "lambda",
        ),
    ],
)
def test_save_of_unsupported_input_preserves_existing_file(model, notes, error, cause, path):
    path.write_bytes(b"old")
    with pytest.raises(error, match=cause):
        bagwood.save(model, path, notes=notes)
    assert [file_path.read_bytes() for file_path in path.parent.iterdir()] == [b"old"]


@contextlib.contextmanager
def limit_file_size(max_bytes):
    resource = pytest.importorskip("resource")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_save_with_write_error_preserves_existing_file(path):
    model = fit_case("forest_regressor")
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="too large"), limit_file_size(1000):
        bagwood.save(model, os.fspath(path))
    assert [file_path.read_bytes() for file_path in path.parent.iterdir()] == [b"old"]
