"""Clone a learner and set its random states."""

from typing import Any

from sklearn.base import clone


def clone_with_seed(
    learner: Any, random_state: int, keep_given: bool = False, **parameters: Any
) -> Any:
    """Return an unfitted clone in which each `random_state` parameter gets a different seed.

    With `keep_given`, only those that are None are set. `parameters` are passed to `set_params`.
    """
    cloned = clone(learner)
    names = sorted(
        name
        for name, value in cloned.get_params().items()
        if name.split("__")[-1] == "random_state" and (value is None or not keep_given)
    )
    random_states = {name: (random_state + offset) % 2**31 for offset, name in enumerate(names)}
    return (
        cloned.set_params(**random_states, **parameters) if random_states or parameters else cloned
    )
