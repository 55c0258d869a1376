"""`load` rejects an invalid file, and states the cause, before any kernel reads its data."""

import functools
import json
import operator
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import bagwood
import model_fuzz
from bagwood.storage.model_file import FORMAT
from bagwood.storage.model_file.codec import archive
from model_fuzz import EditableModelFile
from saved_cases import FIXTURE_DIRECTORY, get_dataset

FOREST_PATH = FIXTURE_DIRECTORY / "format-1" / "forest_classifier.bagwood"
STATE = "fitted/state"
TREES, MEMBER_GROUP = f"{STATE}/trees", f"{STATE}/parts/0"
FEATURE_GROUP = f"{MEMBER_GROUP}/members/teams/0"


@pytest.fixture
def load(tmp_path):
    def load_bytes(content):
        (path := tmp_path / "model").write_bytes(content)
        return bagwood.load(path)

    return load_bytes


def edit_fixture(name, location, change):
    """Return the fixture `name` as bytes, with the value at `location` replaced.

    `change` is the new value, or a function of the old value.
    """
    contents = EditableModelFile(FOREST_PATH.with_stem(name))
    *parent_keys, key = (
        int(path_key) if path_key.isdigit() else path_key for path_key in location.split("/")
    )
    parent = functools.reduce(operator.getitem, parent_keys, contents.model)
    if not callable(change):
        parent[key] = change
    elif isinstance(parent[key], dict) and "in" in parent[key]:
        contents.set_array(parent[key], change(contents.get_array(parent[key])))
    else:
        parent[key] = change(parent[key])
    return contents.to_bytes()


def make_adder(increment):
    return lambda value: value + increment


def drop_last(values):
    return values[:-1]


@pytest.mark.parametrize(
    ("name", "location", "change", "cause"),
    [
        ("forest_classifier", "type", "os.system", "doesn't belong"),
        ("forest_classifier", "parameters/fit", 1, "has no parameter 'fit'"),
        ("forest_classifier", "fitted/predict", 1, "unknown field"),
        ("forest_classifier", f"{TREES}/children", np.ones_like, "don't form trees"),
        ("forest_classifier", f"{TREES}/children", make_adder(10**6), "don't form trees"),
        ("forest_classifier", f"{TREES}/children", np.zeros_like, "least allowed is 1"),
        ("forest_classifier", f"{TREES}/features", make_adder(7), "below 7"),
        ("forest_classifier", f"{TREES}/flags", np.zeros_like, "wrong kind"),
        ("forest_classifier", f"{TREES}/values", make_adder(3), "class or shares"),
        ("forest_classifier", f"{TREES}/sizes", np.zeros_like, "no rows"),
        ("forest_classifier", f"{TREES}/counts", make_adder(1), "don't add up"),
        ("forest_classifier", f"{TREES}/share_column", make_adder(3), "for no class"),
        ("forest_classifier", f"{TREES}/share_remaining", make_adder(1), "class or shares"),
        ("forest_classifier", f"{TREES}/order_start", make_adder(1), "beyond its tree's words"),
        ("forest_classifier", f"{TREES}/thresholds/shape", [10**15], "reaches beyond"),
        ("forest_classifier", f"{STATE}/batches", [], "seeds don't match"),
        ("forest_classifier", f"{STATE}/settings/max_features", 8, "more columns"),
        ("forest_classifier", "fitted/classes/0/value", drop_last, "classes are not"),
        ("forest_regressor", f"{TREES}/note_steps", make_adder(999), "on no node"),
        ("tree_classifier", f"{TREES}/words", make_adder(99), "list of levels"),
        ("c45", f"{TREES}/words", make_adder(1), "list of levels|don't form trees"),
        ("isolation", f"{TREES}/weights", lambda weights: weights / 9, "too deep"),
        ("isolation", f"{TREES}/weights", make_adder(1e12), "too many"),
        ("quantile_forest", f"{STATE}/targets/ranks", make_adder(48), "must be below"),
        ("quantile_forest", f"{STATE}/targets/shares", make_adder(-1), "rise to its whole"),
        ("stratified", f"{STATE}/batches/0/sampling/labels", np.zeros_like, "has no rows"),
        ("disjoint", f"{STATE}/batches/0/sampling/weights", np.zeros_like, "any weight"),
        (
            "bag_c45",
            f"{MEMBER_GROUP}/members/fitted/0/fitted/state/schema/encoders/0",
            {"type": "text_levels", "id": 99, "levels": list("abcdefg")},
            "other columns",
        ),
        ("bag_of_trees", f"{MEMBER_GROUP}/places", np.zeros_like, "places clash"),
        ("bag_knn_classifier", f"{FEATURE_GROUP}/y", make_adder(3), "don't match its classes"),
        ("bag_knn_classifier", f"{FEATURE_GROUP}/drawers", make_adder(3), "must be below"),
        (
            "bag_knn_classifier",
            f"{FEATURE_GROUP}/rows/array",
            lambda rows: np.c_[rows, rows],
            "other columns",
        ),
        (
            "bag_sparse_knn",
            f"{FEATURE_GROUP}/rows/indices",
            make_adder(4),
            "beyond the last column",
        ),
        (
            "bag_svm_classifier",
            f"{MEMBER_GROUP}/members/records/0/n_support",
            make_adder(1),
            "support vectors",
        ),
        (
            "bag_svm_classifier_apart",
            f"{MEMBER_GROUP}/members/fitted/0/fitted/n_support",
            make_adder(1),
            "coefficients",
        ),
        (
            "bag_ridge_regressor",
            f"{MEMBER_GROUP}/reader/sources",
            drop_last,
            "another number of columns",
        ),
        ("fusion_pipeline", "parameters/estimator/parameters/memory", "folder", "pickles"),
    ],
)
def test_load_rejects_invalid_field_with_cause(name, location, change, cause, load):
    with pytest.raises(ValueError, match=f"Cannot load .* at model.*({cause})"):
        load(edit_fixture(name, location, change))


def test_oob_importance_rejects_other_class_count_despite_matching_checksum(load):
    other_fit_record = EditableModelFile(FOREST_PATH.with_stem("stratified")).model["fitted"][
        "state"
    ]["batches"][0]
    model = load(
        edit_fixture(
            "balanced_groups", f"{STATE}/batches/0/data_print", other_fit_record["data_print"]
        )
    )
    with pytest.raises(ValueError, match="not the training data"):
        bagwood.inspection.oob_importance(model, get_dataset("numbers"), get_dataset("three"))


def test_isolation_member_access_fails_if_tree_uses_unsampled_columns(load):
    model = load(edit_fixture("isolation", f"{STATE}/batches/0/features/n_draws", 1))
    with pytest.raises(ValueError, match="didn't draw"):
        model[0]


def edit_entry(name, change):
    contents = EditableModelFile(FOREST_PATH)
    contents.entries[name] = change(contents.entries[name])
    return contents.to_bytes()


def edit_declared_size(size):
    content = bytearray(FOREST_PATH.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, size)
    return content


def make_nested_list(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


INVALID_FILES = {
    "not a zip": lambda: pickle.dumps([1]),
    "cut short": lambda: FOREST_PATH.read_bytes()[:-30],
    "no bagwood.json": lambda: b"PK\x05\x06" + bytes(18),
    "Bad CRC": lambda: FOREST_PATH.read_bytes().replace(b"gini", b"giny"),
    "compressed": lambda: EditableModelFile(FOREST_PATH).to_bytes(zipfile.ZIP_DEFLATED),
    "don't fit": lambda: edit_declared_size(2**32 - 2),
    "Upgrade bagwood": lambda: edit_entry(
        "bagwood.json", lambda _: json.dumps({"format": FORMAT + 1})
    ),
    "not JSON, or nests": lambda: edit_entry("bagwood.json", lambda _: b"[" * 10**6),
    "nests too deeply": lambda: edit_fixture(
        FOREST_PATH.stem, "parameters/class_weight", make_nested_list(200)
    ),
    "as many numbers": lambda: edit_entry("uint8.npy", lambda content: content[:-1]),
    "not a flat array": lambda: edit_entry(
        "float64.npy", lambda content: content.replace(b"<f8", b"|O8")
    ),
    "overlap": lambda: edit_fixture(
        FOREST_PATH.stem, f"{STATE}/batches", lambda batches: batches * 2
    ),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_load_rejects_invalid_container_with_cause(cause, load):
    with pytest.raises(ValueError, match=cause):
        load(INVALID_FILES[cause]())


def test_load_rejects_oversized_json(monkeypatch):
    monkeypatch.setattr(archive, "MAX_JSON_BYTES", 1000)
    with pytest.raises(ValueError, match=r"model\.json has .* the limit is 1,000"):
        bagwood.load(FOREST_PATH)


def test_load_rejects_file_larger_than_memory(monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1, "SC_PAGE_SIZE": 4096}.get, False)
    with pytest.raises(ValueError, match="more than this machine's memory"):
        bagwood.load(FOREST_PATH)


def test_load_rejects_missing_path_and_device_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        bagwood.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="not a regular file"):
        bagwood.load(os.devnull)


@pytest.mark.skipif(sys.platform == "win32", reason="The cap on memory needs POSIX.")
def test_fuzzed_file_raises_value_error_or_loads_working_model():
    result = subprocess.run(
        [sys.executable, model_fuzz.__file__, "400"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    outcome_counts = json.loads(result.stdout)
    assert min(outcome_counts["loaded"], outcome_counts["refused"]) > 50
