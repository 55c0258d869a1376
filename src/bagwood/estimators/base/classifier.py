"""Base classes of classifiers: label encoding, class weights and prediction."""

import abc
import functools
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, check_consistent_length

from bagwood.data import find_class_indices, read_class_weights, read_classes, read_weights
from bagwood.engine.grower.forest import MAX_CLASSES
from bagwood.engine.prediction.predict import predict_labels, predict_means
from bagwood.estimators.base.estimator import BaseModel, BaseTreeModel
from bagwood.estimators.base.fit_targets import FitTargets


def make_class_attributes(classes: list[NDArray]) -> dict[str, Any]:
    """Return `classes_` and `n_classes_`, given one array of `classes` per output."""
    if len(classes) == 1:
        return {"classes_": classes[0], "n_classes_": len(classes[0])}
    return {"classes_": classes, "n_classes_": np.array(list(map(len, classes)))}


class BaseClassifier(ClassifierMixin, BaseModel, abc.ABC):
    _balances_by_weight: ClassVar[bool] = True  # If False, "balanced" uses row counts.
    classes_: Any

    def _validate_targets(self, y: ArrayLike, sample_weight: ArrayLike | None) -> FitTargets:
        outputs = self._split_outputs(y)
        encoded_outputs = (
            self._find_known_classes(outputs) if self._starts_warm else map(read_classes, outputs)
        )
        classes, labels = map(list, zip(*encoded_outputs, strict=True))
        class_counts = [len(output_classes) for output_classes in classes]
        if sum(class_counts) > MAX_CLASSES:
            raise ValueError(
                f"y has {sum(class_counts):,} classes, and the limit is {MAX_CLASSES:,}. "
                "If y is continuous, use a regressor."
            )
        weights = read_weights(sample_weight, len(labels[0]))
        class_weight = self._compute_class_weights(classes, labels, weights)
        if class_weight is not None and not class_weight.all():
            weights = np.where(class_weight > 0, 1.0 if weights is None else weights, 0.0)
            if not weights.any():
                raise ValueError("class_weight leaves no row with a weight above zero.")
        is_single_output = len(outputs) == 1
        return FitTargets(
            labels[0] if is_single_output else np.column_stack(labels),
            weights,
            sum(class_counts),
            () if is_single_output else (0, *np.cumsum(class_counts).tolist()),
            class_weight,
            getattr(self, "class_weight", None) == "balanced_subsample",
            make_class_attributes(classes),
        )

    @property
    def _classes_by_output(self) -> list[NDArray]:
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _find_known_classes(self, outputs: list[Any]) -> list[tuple[NDArray, NDArray]]:
        encoded_outputs = list(
            zip(self._classes_by_output, self._find_classes(outputs), strict=True)
        )
        for (classes, labels), output in zip(encoded_outputs, outputs, strict=True):
            if labels.min() < 0:
                raise ValueError(
                    f"y contains the label {np.asarray(output, object)[labels.argmin()]!r}, "
                    f"but the fitted classes are {classes}. Fit with warm_start=False."
                )
        return encoded_outputs

    def _find_classes(self, outputs: list[Any]) -> list[NDArray]:
        self._check_outputs(len(outputs))
        return list(map(find_class_indices, outputs, self._classes_by_output, strict=True))

    def _compute_class_weights(
        self, classes: list[NDArray], labels: list[NDArray], weights: NDArray | None
    ) -> NDArray | None:
        """Return each row's class weight, multiplied across outputs, or None if there is none."""
        weight_specs = getattr(self, "class_weight", None)
        if weight_specs is None:
            return None
        if isinstance(weight_specs, str):
            weight_specs = ["balanced"] * len(classes)
        elif not isinstance(weight_specs, list):
            weight_specs = [weight_specs]
        if len(weight_specs) != len(classes):
            raise ValueError(
                "For multi-output, number of elements in class_weight should match number of "
                f"outputs. Give a list of {len(classes)} dicts, or 'balanced'."
            )
        if weights is not None and not self._balances_by_weight:
            weights = np.sign(weights)
        factors = [
            read_class_weights(
                {} if weight_spec is None else weight_spec, output_classes, output_labels, weights
            )[output_labels]
            for weight_spec, output_classes, output_labels in zip(
                weight_specs, classes, labels, strict=True
            )
        ]
        with np.errstate(over="ignore"):
            return functools.reduce(
                lambda product, factor: np.minimum(product * factor, 1e300), factors
            )

    @property
    def _votes(self) -> bool:
        voting = getattr(self, "voting", "soft")
        if voting not in ("soft", "hard"):  # It may have been set since the fit.
            self._validate_params()
        return voting == "hard"

    @abc.abstractmethod
    def predict_proba(self, X: Any) -> Any:
        """Return the probabilities of `classes_`, as a list of arrays for multi-output."""

    def _predict_labels(self, X: Any) -> NDArray[np.intp]:
        """Return indices into `classes_`, with one column per output for multi-output."""
        return self.predict_proba(X).argmax(axis=1)

    def predict(self, X: Any) -> NDArray:
        """Predict the most probable class. Ties go to the first in `classes_`."""
        return self._decode_labels(self._predict_labels(X))

    def _decode_labels(self, class_indices: NDArray[np.intp]) -> NDArray:
        """Map `class_indices` to labels. For multi-output, the last axis is the output."""
        if not isinstance(self.classes_, list):
            return self.classes_[class_indices]
        dtype_kinds = {classes.dtype.kind for classes in self.classes_}
        dtype = None if len(dtype_kinds) == 1 or dtype_kinds <= set("biuf") else object
        columns = [
            classes[class_indices[..., output_index]]
            for output_index, classes in enumerate(self.classes_)
        ]
        return np.stack(columns, axis=-1, dtype=dtype)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`, which is -inf where the probability is 0."""
        probabilities = self.predict_proba(X)
        with np.errstate(divide="ignore"):
            return (
                list(map(np.log, probabilities))
                if isinstance(probabilities, list)
                else np.log(probabilities)
            )

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy (subset accuracy for multi-output), for any `y` that `fit` takes."""
        predicted_labels = self._predict_labels(X)
        labels = np.column_stack(self._find_classes(self._split_outputs(y)))
        check_consistent_length(predicted_labels, labels)
        is_correct = (predicted_labels.reshape(labels.shape) == labels).all(axis=1)
        return float(np.average(is_correct, weights=read_weights(sample_weight, len(labels))))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output
        return tags


class BaseTreeClassifier(BaseClassifier, BaseTreeModel):
    """A classifier made of trees.

    A subclass with a different traversal overrides `_predict_probabilities` and `_predict_labels`.
    """

    def _predict_probabilities(self, X: Any) -> NDArray[np.float64]:
        """Return the class probabilities of all outputs, concatenated along axis 1."""
        return predict_means(*self._read(X), self._n_jobs, self._votes)

    def _predict_labels(self, X: Any) -> NDArray[np.intp]:
        if self._require_fitted().trees.output_starts:
            return np.column_stack(
                [probabilities.argmax(axis=1) for probabilities in self.predict_proba(X)]
            )
        return predict_labels(*self._read(X), self._n_jobs, self._votes)

    def predict_proba(self, X: Any) -> Any:
        """Predict class probabilities: the mean over trees, or with hard voting the vote fractions.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), in the order of `classes_`
            For multi-output, a list of such arrays.
        """
        probabilities = self._predict_probabilities(X)
        output_starts = self._fitted.trees.output_starts
        return (
            np.split(probabilities, output_starts[1:-1], axis=1) if output_starts else probabilities
        )
