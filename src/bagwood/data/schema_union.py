"""Merge the schemas and classes of several models."""

import pickle
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bagwood.data.column import ColumnType
from bagwood.data.encoders import (
    CategoryEncoder,
    Encoder,
    TextCategoryEncoder,
    fit_category_encoder,
)
from bagwood.data.frame_columns import read_column
from bagwood.data.schema import Schema


def check_same_columns(schemas: Sequence[Schema]) -> None:
    first_schema = schemas[0]
    for model_index, other in enumerate(schemas):
        if other.n_features != first_schema.n_features:
            raise ValueError(
                f"Model 0 has {first_schema.n_features} columns, but model {model_index} has "
                f"{other.n_features}. Fit them on the same columns, or fuse them as sources."
            )
        if other.column_names != first_schema.column_names:
            if first_schema.column_names is None or other.column_names is None:
                raise ValueError(f"Of models 0 and {model_index}, only one has column names.")
            expected_name, actual_name = next(
                pair
                for pair in zip(first_schema.column_names, other.column_names, strict=True)
                if pair[0] != pair[1]
            )
            raise ValueError(
                f"Model {model_index} has the column {actual_name!r} where model 0 has "
                f"{expected_name!r}. "
                "Fit them on the same columns, in the same order."
            )


def check_same_column_types(schemas: Sequence[Schema]) -> None:
    """Raise ValueError if a column's type differs between `schemas`.

    Requires `check_same_columns` to have passed. An all-missing column matches any type.
    """
    for index, column_types in enumerate(zip(*(schema.kinds for schema in schemas), strict=True)):
        if (
            len(
                distinct_types := [
                    column_type
                    for column_type in dict.fromkeys(column_types)
                    if column_type is not ColumnType.BLANK
                ]
            )
            > 1
        ):
            column_description = schemas[0].describe_column(index)
            raise ValueError(
                f"{column_description} holds {distinct_types[0]} in one model and "
                f"{distinct_types[1]} in another."
            )


def _get_categories(encoder: CategoryEncoder) -> NDArray:
    return (
        np.array(encoder.levels, object)
        if isinstance(encoder, TextCategoryEncoder)
        else encoder.levels
    )


def _merge_column(index: int, schemas: Sequence[Schema]) -> tuple[ColumnType, Encoder | None]:
    """Return the merged type and encoder of column `index`.

    Schemas in which it is all-missing are ignored, because their models never split on it.
    """
    non_empty_schemas = [
        schema for schema in schemas if schema.kinds[index] is not ColumnType.BLANK
    ]
    if not non_empty_schemas:
        return ColumnType.BLANK, next(
            (candidate.encoders[index] for candidate in schemas if index in candidate.encoders),
            None,
        )
    column_description = schemas[0].describe_column(index)
    encoders = [candidate_schema.encoders.get(index) for candidate_schema in non_empty_schemas]
    column_type = non_empty_schemas[0].kinds[index]
    category_encoders = [encoder for encoder in encoders if isinstance(encoder, CategoryEncoder)]
    if len(category_encoders) == len(encoders):
        return column_type, fit_category_encoder(
            np.concatenate(list(map(_get_categories, category_encoders)))
        )
    if category_encoders:
        raise ValueError(
            f"{column_description} is categorical in one model and not in another. Fit them with "
            "the same "
            "categorical_features."
        )
    if len(set(map(pickle.dumps, encoders))) > 1:
        raise ValueError(
            f"{column_description} has values that float64 can't tell apart, which each model "
            "measures from "
            "its own origin. Round the column, and fit them again."
        )
    return column_type, encoders[0]


def merge_schemas(schemas: Sequence[Schema]) -> Schema:
    """Return a schema with the categories of all `schemas`, which passed `check_same_columns`."""
    check_same_column_types(schemas)
    first_schema = schemas[0]
    columns = [_merge_column(index, schemas) for index in range(first_schema.n_features)]
    return Schema(
        first_schema.column_names,
        [column_type for column_type, _ in columns],
        {index: encoder for index, (_, encoder) in enumerate(columns) if encoder is not None},
        frozenset(
            index
            for index in frozenset.union(*(schema.booleans for schema in schemas))
            if all(
                index in model_schema.booleans or model_schema.kinds[index] is ColumnType.BLANK
                for model_schema in schemas
            )
        ),
    )


def map_category_codes(schema: Schema, merged_schema: Schema) -> dict[int, NDArray[np.intp]]:
    """Map each categorical column of `schema` to its categories' codes in `merged_schema`."""
    return {
        index: merged_schema.encoders[index].encode(_get_categories(encoder)).astype(np.intp)
        if len(encoder.levels)
        else np.empty(0, np.intp)
        for index, encoder in schema.encoders.items()
        if isinstance(encoder, CategoryEncoder)
    }


def merge_classes(classes: Sequence[NDArray]) -> NDArray:
    column_type, *other_types = dict.fromkeys(
        read_column(model_classes, "classes_").kind for model_classes in classes
    )
    if other_types:
        raise ValueError(
            f"One model's classes are {column_type}, and another's are {other_types[0]}."
        )
    return np.unique(np.concatenate(classes))
