"""The record common to all estimators: parameters, `set_output` and metadata routing requests."""

from collections.abc import Callable
from typing import Any

from sklearn.utils._metadata_requests import SIMPLE_METHODS

from bagwood.storage.model_file.codec.fields import (
    Field,
    MappingField,
    OptionalField,
    PrimitiveField,
    Record,
    require_condition,
)
from bagwood.storage.model_file.codec.value_fields import ESTIMATOR, VALUE


def _get_requests(estimator: Any) -> dict[str, Any] | None:
    if (request := vars(estimator).get("_metadata_request")) is None:
        return None
    return {
        name: method_requests
        for name in SIMPLE_METHODS
        if (method_requests := getattr(request, name).requests)
    }


def _set_requests(estimator: Any, requests: dict[str, dict[str, Any]]) -> None:
    request = estimator._get_metadata_request()
    for method, aliases in requests.items():
        require_condition(method in SIMPLE_METHODS, "it routes metadata to an unknown method")
        for name, alias in aliases.items():
            getattr(request, method).add_request(param=name, alias=alias)
    estimator._metadata_request = request


def declare_estimator(
    tag: str,
    estimator_class: type,
    fitted: Field,
    *,
    parameters_of: Callable[[Any], dict[str, Any]],
    create: Callable[[Any, dict[str, Any]], Any],
    is_fitted: Callable[[Any], bool],
    restore: Callable[..., object],
    supports_value: Callable[[Any], bool] | None = None,
) -> Record:
    """Register `estimator_class` in the format under `tag`, and return its record.

    The field `fitted` serializes a fitted estimator, and reads the keyword arguments of `restore`.
    """

    def get_fields(estimator: Any) -> dict[str, Any]:
        return {
            "parameters": parameters_of(estimator),
            "output": vars(estimator).get("_sklearn_output_config", {}).get("transform"),
            "requests": _get_requests(estimator),
            "fitted": estimator if is_fitted(estimator) else None,
        }

    def make_estimator(
        parameters: dict, output: str | None, requests: dict | None, fitted: Any
    ) -> Any:
        estimator = create(estimator_class, parameters)
        if hasattr(estimator, "_parameter_constraints"):
            estimator._validate_params()
        if output is not None:
            estimator._sklearn_output_config = {"transform": output}
        if requests is not None:
            _set_requests(estimator, requests)
        if fitted is not None:
            restore(estimator, **fitted)
        return estimator

    fields: dict[str, Field] = {
        "parameters": MappingField(VALUE),
        "output": OptionalField(PrimitiveField(str, ("default", "pandas", "polars"))),
        "requests": OptionalField(MappingField(MappingField(VALUE))),
        "fitted": OptionalField(fitted),
    }
    record = Record(
        estimator_class,
        fields,
        take=get_fields,
        make=make_estimator,
        has_isolated_sizes=True,
        supports_value=supports_value,
    )
    for union in (VALUE, ESTIMATOR):
        union.add_records({tag: record})
    return record
