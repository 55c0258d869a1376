"""The inputs of a backend's `fit`."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data.indexing import take_subset
from bagwood.engine.sampling.sampler import RowSampler
from bagwood.engine.sampling.structured_samplers import is_disjoint
from bagwood.members.base.seeding import clone_with_seed
from bagwood.parallel.threads import make_slices

_MAX_BATCH_COUNTS = 2**22  # Members times rows.


@dataclass(frozen=True)
class MemberSpec:
    """The learner, seeds, features and sampler of some members.

    Arrays have one entry per member.
    """

    learner: Any  # Unfitted.
    numbers: NDArray[np.intp]  # Member indices in the ensemble.
    states: NDArray[np.intp]  # Seeds for the `random_state` parameters.
    overrides: Mapping[str, NDArray]  # Parameters that differ from member to member.
    features: list[NDArray[np.intp]] | None  # Columns of X, possibly repeated. None means all.
    sampling: RowSampler
    seeds: NDArray[np.uint64]
    classes: NDArray[np.intp] | None  # The `classes_` of a member that sampled every class.

    def __len__(self) -> int:
        return len(self.seeds)

    def select_members(self, members: NDArray[np.intp]) -> MemberSpec:
        return replace(
            self,
            numbers=self.numbers[members],
            states=self.states[members],
            overrides={name: values[members] for name, values in self.overrides.items()},
            features=None if self.features is None else [self.features[index] for index in members],
            seeds=self.seeds[members],
        )

    def get_member_factory(self, index: int) -> Callable[[], Any]:
        """Return a picklable function that creates the unfitted member `index`."""
        member_parameters = {name: values[index].item() for name, values in self.overrides.items()}
        return partial(clone_with_seed, self.learner, int(self.states[index]), **member_parameters)

    def create_member(self, index: int) -> Any:
        return self.get_member_factory(index)()

    def get_features(self, index: int) -> NDArray[np.intp] | None:
        return None if self.features is None else self.features[index]

    def get_parameter_values(self, name: str) -> NDArray:
        """Return each member's value of the numeric parameter `name`."""
        return self.overrides.get(name, np.full(len(self), getattr(self.learner, name)))

    def select_columns(self, index: int, X: Any) -> Any:
        """Return the columns of `X` that member `index` uses."""
        return X if self.features is None else take_subset(X, columns=self.features[index])


@dataclass(frozen=True)
class FitTask:
    """Each member fits X and y with its sample counts as weights. Zero-weight rows are removed."""

    recipe: MemberSpec
    X: Any
    # Indices into `recipe.classes`, or regression targets with one column per output if there are
    # several.
    y: NDArray
    rows: NDArray[np.intp] | None  # Indices of X's rows among the sampler's. None means all.
    n_threads: int
    progress: Callable[[int], object]  # Called with the number of newly fitted members.

    @property
    def n_classes(self) -> int:
        return 0 if self.recipe.classes is None else len(self.recipe.classes)

    @property
    def is_disjoint(self) -> bool:
        """Whether sampling is disjoint, in which case a member receives only its sampled rows."""
        return is_disjoint(self.recipe.sampling)

    def compute_sample_counts(self, members: slice = slice(None)) -> NDArray[np.int32]:
        """Return how often each of `members` sampled each row, of shape (members, rows)."""
        sample_counts = self.recipe.sampling.draw_sample_counts(self.recipe.seeds[members])
        return sample_counts if self.rows is None else sample_counts.take(self.rows, axis=1)

    def iter_count_batches(self) -> Iterator[NDArray[np.int32]]:
        """Yield the sample counts of all members, in batches of bounded size."""
        return map(
            self.compute_sample_counts,
            make_slices(len(self.recipe), _MAX_BATCH_COUNTS // len(self.y) + 1),
        )

    def iter_member_counts(self) -> Iterator[NDArray[np.int32]]:
        return itertools.chain.from_iterable(self.iter_count_batches())

    def select_members(self, members: NDArray[np.intp]) -> FitTask:
        return replace(self, recipe=self.recipe.select_members(members))

    def select_rows(self, rows: NDArray[np.intp]) -> FitTask:
        sampler_rows = rows if self.rows is None else self.rows[rows]
        return replace(self, X=take_subset(self.X, rows), y=self.y[rows], rows=sampler_rows)

    def select_classes(self, class_mask: NDArray[np.bool_]) -> FitTask:
        """Return the task restricted to the rows of the classes in `class_mask`."""
        if class_mask.all():
            return self
        assert self.recipe.classes is not None
        task = self.select_rows(np.flatnonzero(class_mask[self.y]))
        spec = replace(self.recipe, classes=self.recipe.classes[class_mask])
        return replace(task, recipe=spec, y=(class_mask.cumsum() - 1)[task.y])
