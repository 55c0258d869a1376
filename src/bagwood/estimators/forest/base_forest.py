"""The base class of forests: growing, warm starts and access to the trees."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.engine.grower.forest import grow_forest
from bagwood.engine.prediction.decision_paths import compute_decision_paths, find_leaf_ids
from bagwood.engine.sampling.sampler import SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.estimators.base.ensemble import BaseTreeEnsemble, to_member_random_state
from bagwood.estimators.base.progress import show_progress_bar
from bagwood.estimators.base.sampler_factory import make_row_sampler, uses_row_sampling
from bagwood.estimators.tree.base_cart import BaseCARTModel, CARTState, FitInputs, FitRecord
from bagwood.estimators.tree.base_decision_tree import (
    BaseDecisionTree,
    TreeMemberSpec,
    make_member_trees,
)
from bagwood.parallel.threads import count_threads


class BaseForest(BaseTreeEnsemble, BaseCARTModel):
    """A forest. Subclasses define the type of target and the parameter defaults."""

    _member_class: ClassVar[type[BaseDecisionTree]]

    bootstrap: bool
    max_samples: float | None
    n_jobs: int | None
    verbose: int

    def _grow(
        self, fit_inputs: FitInputs, seeds: Seeds, n_kept: int, is_auxiliary: bool = False
    ) -> CARTState:
        """Grow one tree per seed, skipping the first `n_kept` seeds.

        `is_auxiliary` requests an auxiliary forest, which is grown only for out-of-bag estimates
        and always samples with replacement.
        """
        table = fit_inputs.table
        fit_targets = fit_inputs.fit_targets
        weights = fit_targets.sample_weight
        samples_rows = is_auxiliary or uses_row_sampling(self)
        if samples_rows:
            sampler = make_row_sampler(
                self, fit_targets, is_auxiliary or self.bootstrap, int(seeds.draws[0])
            )
        else:
            sampler = SimpleSampler(table.n_rows, None, weights)
        seeds = seeds._replace(draws=sampler.derive_member_seeds(seeds.draws)).select_trees(
            slice(n_kept, None)
        )
        label = "Auxiliary trees" if is_auxiliary else "Trees"
        with show_progress_bar(label, len(seeds.draws), bool(self.verbose)) as advance_progress:
            target = fit_targets.to_engine_target(samples_rows)
            n_threads = count_threads(self.n_jobs)
            trees = grow_forest(
                table,
                target,
                sampler,
                fit_inputs.tree_parameters,
                seeds,
                n_threads,
                advance_progress,
            )
        if not samples_rows and weights is not None:  # Store only which weights are nonzero.
            active_mask = None if weights.all() else (weights > 0).view(np.uint8)
            sampler = SimpleSampler(table.n_rows, None, active_mask)
        record = FitRecord(sampler, seeds, self.estimator, fit_inputs.tree_parameters)
        return CARTState(fit_inputs.schema, trees, fit_inputs.tree_parameters, (record,))

    def _extend_forest(
        self, fit_inputs: FitInputs, seed: int, kept_state: CARTState | None, n_trees: int
    ) -> CARTState:
        """Return `kept_state`, if any, extended with new trees to a total of `n_trees`."""
        seeds = Seeds.from_seed(seed, n_trees)
        if kept_state is None:
            return self._grow(fit_inputs, seeds, 0)
        if len(kept_state) == n_trees:
            return kept_state
        state = kept_state.concatenate(self._grow(fit_inputs, seeds, len(kept_state)))
        return replace(state, settings=fit_inputs.tree_parameters)

    @property
    def estimator(self) -> BaseDecisionTree:
        """An unfitted tree with the members' parameters."""
        parameter_names = set(self._member_class._get_param_names()) - {
            "class_weight",
            "random_state",
        }
        return self._member_class(
            **{name: getattr(self, name) for name in parameter_names if hasattr(self, name)}
        )

    def _make_members(self) -> list[Any]:
        state = self._fitted
        tree_records = [
            record._replace(seeds=record.seeds.select_trees(slice(index, index + 1)))
            for record in state.batches
            for index in range(len(record.seeds.draws))
        ]
        member_specs = [
            TreeMemberSpec(
                record.template, record.settings, to_member_random_state(record.seeds.splits[0])
            )
            for record in tree_records
        ]
        members = make_member_trees(
            state, member_specs, getattr(self, "classes_", None), self._votes
        )
        for member, record in zip(members, tree_records, strict=True):
            member._fitted.batches = (record,)
        return members

    def _replace_members(self, members: list[Any]) -> None:
        reference_state = self.estimators_[0]._fitted
        if not members or not all(
            reference_state.is_compatible(getattr(candidate, "_fitted", None))
            for candidate in members
        ):
            raise ValueError(
                "estimators_ takes one or more members of bagwood forests that have the same "
                "columns, categories and classes as this one."
            )
        first_trees, *other_trees = (member._fitted.trees for member in members)
        records = tuple(member._fitted.batches[0] for member in members)
        self._set_fitted_state(
            replace(self._fitted, trees=first_trees.concatenate(*other_trees), batches=records)
        )

    @property
    def estimators_samples_(self) -> list[NDArray[np.int32]]:
        """The row indices sampled for each tree, with repeats. Regenerated on each access."""
        self._require_fitted()
        records = self._fitted.batches
        return [
            rows for record in records for rows in record.sampling.draw_rows(record.seeds.draws)
        ]

    def apply(self, X: Any) -> NDArray[np.intp]:
        """Return the id of the leaf that each row reaches in each tree, as in its `tree_`.

        Returns
        -------
        ndarray of shape (n_samples, n_estimators)
        """
        return find_leaf_ids(*self._read(X), self.n_jobs)

    def decision_path(self, X: Any) -> tuple[scipy.sparse.csr_matrix, NDArray[np.intp]]:
        """Return the nodes on each row's path through each tree.

        Returns
        -------
        indicator : sparse matrix of shape (n_samples, n_nodes)
        n_nodes_ptr : ndarray of shape (n_estimators + 1,)
            The columns of tree i are `n_nodes_ptr[i]:n_nodes_ptr[i + 1]`.
        """
        return compute_decision_paths(
            *self._read(X), self.n_jobs
        ), self._fitted.trees.node_starts.copy()
