"""A pytest plugin that runs scikit-learn's installed tests on bagwood's classes.

Tests in exceptions.toml must fail (those under `random_stream` may). All others must pass.
"""

import fnmatch
import tomllib
from pathlib import Path

import pytest
import sklearn.ensemble
import sklearn.tree

import bagwood

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text())

for module in (sklearn.ensemble, sklearn.tree):
    for name in set(bagwood.__all__) & set(module.__all__):
        setattr(module, name, getattr(bagwood, name))


def pytest_collection_modifyitems(items):
    for item in items:
        name, _, parameters = item.name.removesuffix("]").partition("[")
        module = item.module.__name__.rpartition(".")[2]
        for category, reasons in EXCEPTIONS.items():
            for pattern, reason in reasons.items():
                title = (
                    f"{module}::" * ("::" in pattern) + name + f" {parameters}" * (" " in pattern)
                )
                if fnmatch.fnmatchcase(title, pattern):
                    item.add_marker(
                        pytest.mark.xfail(reason=reason, strict=category != "random_stream")
                    )
