"""Fuzz model files: corrupt fixtures at random, load them, and exercise the models that load.

    python tests/support/model_fuzz.py N_CASES [FIRST_SEED]

It prints each case that results in neither a ValueError nor a working model, then the outcome
counts. Set NUMBA_BOUNDSCHECK=1 to make an out-of-bounds index in a kernel fail its case.
"""

import collections
import contextlib
import copy
import faulthandler
import io
import json
import math
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import bagwood
from saved_cases import (
    CASES,
    FIXTURE_DIRECTORY,
    get_dataset,
    list_inspection_calls,
    list_stable_calls,
)

MAX_MEMORY_BYTES = 2**31  # In addition to the memory used after the imports.
CASE_TIMEOUT_SECONDS = 120  # A case may have to compile kernels.
MAX_LOAD_SECONDS = 1  # CPU time.
INTEGER_VALUES = [
    -(2**63),
    -(2**31),
    -2,
    -1,
    0,
    1,
    2,
    3,
    7,
    8,
    31,
    255,
    256,
    10**5,
    2**31,
    2**32,
    2**63 - 1,
]
FLOAT_VALUES = [math.nan, math.inf, -math.inf, 0.0, -0.5, 0.5, -1.0, 2.0, -1e9, 1e9, 1e308, 5e-324]
OTHER_VALUES = [None, True, False, "", "nan", "auto", [], {}, [0], [[]], 10**30, {"type": "skops"}]


class EditableModelFile:
    """A model file, opened for editing."""

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            self.entries = {name: archive.read(name) for name in archive.namelist()}
        self.model = json.loads(self.entries["model.json"])

    def _read_pool(self, name: str) -> np.ndarray:
        content = self.entries.get(f"{name}.npy")
        return np.empty(0, name) if content is None else np.load(io.BytesIO(content))

    def get_array(self, record: dict[str, Any]) -> np.ndarray:
        """Return the array that `record` refers to. Text and complex values are not decoded."""
        elements = self._read_pool(record["in"])[record["start"] :][: math.prod(record["shape"])]
        wide_dtype = {"f": "float64", "c": "float64"}.get(record["dtype"][0], "int64")
        return elements.astype(wide_dtype).reshape(record["shape"])

    def set_array(self, record: dict[str, Any], array: np.ndarray) -> None:
        pool, buffer = self._read_pool(array.dtype.name), io.BytesIO()
        np.save(buffer, np.concatenate([pool, array.ravel()]))
        self.entries[f"{array.dtype.name}.npy"] = buffer.getvalue()
        record |= {"in": array.dtype.name, "start": len(pool), "shape": list(array.shape)}

    def to_bytes(self, compression: int = zipfile.ZIP_STORED) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", compression) as archive:
            for name, content in (self.entries | {"model.json": json.dumps(self.model)}).items():
                archive.writestr(zipfile.ZipInfo(name), content, compression)
        return buffer.getvalue()


def iterate_locations(node: Any, include_arrays: bool) -> Iterator[tuple[Any, Any]]:
    """Yield (container, key) for each item nested in the JSON value `node`."""
    if isinstance(node, list) or (isinstance(node, dict) and (include_arrays or "in" not in node)):
        for key in range(len(node)) if isinstance(node, list) else node:
            yield node, key
            yield from iterate_locations(node[key], include_arrays)


def edit_json(contents: EditableModelFile, other: EditableModelFile, rng: random.Random) -> None:
    include_arrays = rng.random() < 0.2
    parent, key = rng.choice(list(iterate_locations(contents.model, include_arrays)))
    value, random_value = parent[key], rng.random()
    # A value stored under the same key is the most likely to pass validation.
    if random_value < 0.3:
        donors = iterate_locations([contents.model, other.model], include_arrays)
        candidates = [
            container[name]
            for container, name in donors
            if name == key and container[name] != value
        ]
        parent[key] = copy.deepcopy(rng.choice(candidates or OTHER_VALUES))
    elif random_value < 0.4:
        del parent[key]
    elif random_value < 0.5:
        parent[key] = copy.deepcopy(rng.choice(OTHER_VALUES))
    elif isinstance(value, bool):
        parent[key] = not value
    elif isinstance(value, int):
        parent[key] = rng.choice([value - 1, value + 1, rng.choice(INTEGER_VALUES)])
    elif isinstance(value, list) and value:
        parent[key] = rng.choice([value[1:], value[::-1], value + copy.deepcopy(value[-1:])])
    else:
        parent[key] = rng.choice(FLOAT_VALUES) if isinstance(value, float) else None


def edit_array(contents: EditableModelFile, other: EditableModelFile, rng: random.Random) -> None:
    values = (parent[key] for parent, key in iterate_locations(contents.model, False))
    records = [
        value
        for value in values
        if isinstance(value, dict) and "in" in value and all(value["shape"])
    ]
    record = rng.choice(records)
    array, random_value = contents.get_array(record), rng.random()
    elements, index = array.reshape(-1), rng.randrange(array.size)
    if random_value < 0.15 and array.ndim:
        axis = rng.randrange(array.ndim)
        length = rng.choice([0, array.shape[axis] - 1, array.shape[axis] + 1])
        array = array.take(np.arange(length), axis, mode="wrap")
    elif random_value < 0.35:
        pair = [index, rng.randrange(array.size)]
        elements[pair] = elements[pair[::-1]]
    elif random_value < 0.65:
        elements[index : index + 1] += rng.choice([-2, -1, 1, 2])
    else:
        selection = slice(None) if random_value > 0.93 else index
        elements[selection] = rng.choice(
            FLOAT_VALUES if array.dtype.kind == "f" else INTEGER_VALUES
        )
    contents.set_array(record, array)


def edit_entry(contents: EditableModelFile, other: EditableModelFile, rng: random.Random) -> None:
    """Flip one bit of an entry, with a bias toward its header. The zip checksum stays valid."""
    name = rng.choice(sorted(contents.entries.keys() - {"model.json"}))
    content = bytearray(contents.entries[name])
    content[rng.randrange(rng.choice([min(len(content), 128), len(content)]))] ^= (
        1 << rng.randrange(8)
    )
    contents.entries[name] = bytes(content)


def corrupt_file(path: Path, other: Path, rng: random.Random) -> bytes:
    content, random_value = bytearray(path.read_bytes()), rng.random()
    if random_value < 0.05:
        return content[: rng.randrange(len(content))]
    if random_value < 0.15:  # The zip's directory is at the end, and has no checksum.
        index = -1 - rng.randrange(rng.choice([400, len(content)]))
        content[index] ^= 1 << rng.randrange(8)
        return content
    contents = EditableModelFile(path)
    edit = rng.choices([edit_json, edit_array, edit_entry], [4, 5, 1])[0]
    for _ in range(rng.choice([1, 1, 1, 2])):
        edit(contents, EditableModelFile(other), rng)
    return contents.to_bytes()


def exercise_model(model: Any, name: str, original: Any) -> None:
    """Call the methods of `model`. A valid edited model may reject X, or be unfitted."""
    case = CASES[name]
    calls = list_stable_calls(model, get_dataset(case.X))
    if model.__sklearn_is_fitted__():
        calls |= list_inspection_calls(model, case)
        tree_parameters = (getattr(item._fitted, "settings", None) for item in (model, original))
        if len(set(tree_parameters)) > 1:  # Each auxiliary forest might compile another grower.
            calls = {key: item for key, item in calls.items() if key not in ("curve", "importance")}
    for call in calls.values():
        with contextlib.suppress(ValueError):
            call()


def run_case(seed: int, paths: list[Path], output_path: Path) -> str:
    rng = random.Random(seed)
    path, other = rng.choice(paths), rng.choice(paths)
    output_path.write_bytes(corrupt_file(path, other, rng))
    original, start = bagwood.load(path), time.process_time()
    try:
        model = bagwood.load(output_path)
    except ValueError:
        model = None
    assert time.process_time() - start < MAX_LOAD_SECONDS
    if model is None:
        return "refused"
    exercise_model(model, path.stem, original)
    return "loaded"


def main(n_cases: int, first_seed: int = 0) -> None:
    warnings.simplefilter("ignore")
    faulthandler.enable()
    if (statm_path := Path("/proc/self/statm")).exists():
        limit = int(statm_path.read_text().split()[0]) * resource.getpagesize() + MAX_MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    paths, outcome_counts = (
        sorted(FIXTURE_DIRECTORY.glob("*/*.bagwood")),
        collections.Counter[str](),
    )
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(first_seed, first_seed + n_cases):
            faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True)
            print(f"case {seed}", end="\r", file=sys.stderr)  # Identifies the case after a crash.
            try:
                outcome_counts[run_case(seed, paths, Path(directory, "model"))] += 1
            except Exception:
                outcome_counts["failed"] += 1
                print(f"Case {seed} failed: {traceback.format_exc(-3)}", flush=True)
    print(json.dumps(outcome_counts))
    sys.exit(outcome_counts["failed"] > 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
