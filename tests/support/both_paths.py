"""Fit a bagged model with its batched backend and individually, on the same samples."""

from unittest import mock

from sklearn.base import clone

from bagwood.members import dispatch
from bagwood.members.base.individual import IndividualMembers


def uses_batched_backend(model):
    return not any(isinstance(group.members, IndividualMembers) for group in model._fitted.parts)


def fit_batched_and_individually(model, X, y, **arguments):
    """Return the (batched, individual) fits of `model`, which must have a `random_state`."""
    with mock.patch.object(dispatch, "BACKENDS", []):
        individual = clone(model).fit(X, y, **arguments)
    return clone(model).fit(X, y, **arguments), individual
