"""The records of a model's schema, and of the input converters of bagged members."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.impute import MissingIndicator
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder

from bagwood.data import Schema, Table
from bagwood.data.column import ColumnType
from bagwood.data.encoders import (
    NumericCategoryEncoder,
    OffsetEncoder,
    RankEncoder,
    TextCategoryEncoder,
)
from bagwood.data.schema import MAX_COLUMNS
from bagwood.estimators.bagging.input_converters import (
    EncodingConverter,
    InputConverter,
    PassthroughConverter,
    TableConverter,
)
from bagwood.estimators.bagging.table_encoder import TableEncoder
from bagwood.storage.model_file.codec.array_fields import (
    ArrayField,
    make_finite_field,
    make_float_field,
    make_index_field,
)
from bagwood.storage.model_file.codec.fields import (
    BOOLEAN,
    FloatField,
    IntegerField,
    ListField,
    OptionalField,
    Record,
    UnionField,
    UniqueStringsField,
    require_condition,
)
from bagwood.storage.model_file.records.sklearn_estimators import SCALER, check_fitted

# Indexed by the type code in the file.
_COLUMN_TYPES = (
    ColumnType.NUMBER,
    ColumnType.TEXT,
    ColumnType.DATE,
    ColumnType.DURATION,
    ColumnType.TIME,
    ColumnType.BLANK,
)
_COLUMN_TYPE_CODES = {kind: code for code, kind in enumerate(_COLUMN_TYPES)}


def check_ascending(values: NDArray, min_length: int = 0) -> None:
    """Check that `values` are strictly ascending, not NaN, and at least `min_length` in number."""
    is_ascending = (values[:-1] < values[1:]).all() and (values == values).all()
    require_condition(
        is_ascending and len(values) >= min_length, "its values don't rise, or are too few"
    )


_EXTENDED_PRECISION_VECTOR = ArrayField(None, None, kinds="fc")
_ENCODER = UnionField(
    {
        "shift": Record(OffsetEncoder, {"origin": FloatField(-1e290, 1e290)}),
        "positions": Record(
            RankEncoder,
            {"known": _EXTENDED_PRECISION_VECTOR},
            check=lambda encoder: check_ascending(encoder.known, 2),
            is_shared=True,
        ),
        "number_levels": Record(
            NumericCategoryEncoder,
            {"levels": _EXTENDED_PRECISION_VECTOR},
            check=lambda encoder: check_ascending(encoder.levels),
            is_shared=True,
        ),
        "text_levels": Record(
            TextCategoryEncoder,
            {"levels": UniqueStringsField()},
            make=lambda levels: TextCategoryEncoder(levels),
            is_shared=True,
        ),
    }
)


def _make_schema(
    kinds: NDArray, names: Any, encoded: NDArray, encoders: list, booleans: NDArray
) -> Schema:
    require_condition(0 < len(kinds) <= MAX_COLUMNS, "it has no columns, or too many")
    encoders_by_column = dict(zip(encoded.tolist(), encoders, strict=True))
    schema = Schema(
        names,
        [_COLUMN_TYPES[type_code] for type_code in kinds.tolist()],
        encoders_by_column,
        frozenset(booleans.tolist()),
    )
    for column, encoder in encoders_by_column.items():
        require_condition(
            isinstance(encoder, TextCategoryEncoder) == (schema.kinds[column] is ColumnType.TEXT),
            "a column's encoder is for another kind",
        )
    return schema


SCHEMA = Record(
    Schema,
    {
        "kinds": make_index_field("features", below=len(_COLUMN_TYPES), dtype=np.uint8),
        "names": OptionalField(UniqueStringsField("features", tuple)),
        "encoded": make_index_field("encoders", below="features"),
        "encoders": ListField(_ENCODER, "encoders"),
        "booleans": make_index_field(None, below="features"),
    },
    take=lambda schema: {
        "kinds": [_COLUMN_TYPE_CODES[kind] for kind in schema.kinds],
        "names": schema.column_names,
        "encoded": list(schema.encoders),
        "encoders": schema.encoders.values(),
        "booleans": sorted(schema.booleans),
    },
    make=_make_schema,
    sizes=lambda schema: {"features": schema.n_features},
)


def check_text_encoders(schema: Schema) -> None:
    """Check that each text column has an encoder. Some schemas only name the columns."""
    n_encoded = sum(
        isinstance(encoder, TextCategoryEncoder) for encoder in schema.encoders.values()
    )
    require_condition(
        schema.kinds.count(ColumnType.TEXT) == n_encoded, "a column of text has no levels"
    )


def _make_missing_indicator(n_features: int, flagged_columns: NDArray) -> MissingIndicator:
    row = np.zeros((1, n_features))
    row[0, flagged_columns] = np.nan
    return MissingIndicator(error_on_new=False).fit(row)


def _make_discretizer(edges: list[NDArray]) -> KBinsDiscretizer:
    bins = KBinsDiscretizer(encode="ordinal", subsample=None)
    bins.n_features_in_, bins.bin_edges_ = len(edges), np.fromiter(edges, object)
    bins.n_bins_ = np.array([len(column_edges) - 1 for column_edges in edges])
    return bins


def _make_one_hot_encoder(
    most: int, levels: list[NDArray], rare: list[NDArray | None]
) -> OneHotEncoder:
    """Return a fitted encoder with the categories `levels` and the infrequent indices `rare`.

    The output column indices are derived and never read from the file: SciPy does not check them.
    """
    encoder = OneHotEncoder(handle_unknown="ignore", max_categories=most, sparse_output=False)
    encoder.fit(np.zeros((1, len(levels)), np.intp))
    encoder.categories_ = levels
    encoder._infrequent_indices = rare
    for column, (categories, rare_indices) in enumerate(zip(levels, rare, strict=True)):
        check_ascending(categories, 1)
        encoder._n_features_outs[column] = len(categories)
        if rare_indices is not None:
            check_ascending(rare_indices, 1)
            is_common = np.ones(len(categories), bool)
            is_common[rare_indices] = False
            output_indices = np.where(is_common, is_common.cumsum() - 1, is_common.sum())
            encoder._default_to_infrequent_mappings[column] = output_indices
            encoder._n_features_outs[column] = int(is_common.sum()) + 1
    return encoder


def _make_encoding_converter(
    schema: Schema,
    for_bayes: bool,
    gives_counts: bool,
    flagged: NDArray | None,
    **encoder_fields: Any,
) -> EncodingConverter:
    check_text_encoders(schema)
    encoder: Any = TableEncoder(for_bayes)
    vars(encoder).update({f"_{name}": value for name, value in encoder_fields.items()})
    encoder.schema_ = schema
    encoder.gives_counts_ = gives_counts
    encoder._features, encoder._is_level = None, schema.n_levels > 0
    n_numeric = np.count_nonzero(~encoder._is_level)
    encoder._flags = None if flagged is None else _make_missing_indicator(int(n_numeric), flagged)
    if encoder._scaler is not None:
        check_fitted(encoder._scaler)
    require_condition(
        encoder._bins is None or encoder._scaler is not None, "it has bins but no scaler"
    )
    # The members' kernels rely on this number of columns.
    row = encoder.encode_table(Table(np.zeros((1, schema.n_features)), schema.n_levels))
    require_condition(
        row.shape[1] == len(encoder._sources), "it gives another number of columns than it lists"
    )
    return EncodingConverter(schema, encoder)


_TABLE_ENCODER_FIELDS = {
    "is_sparse": BOOLEAN,
    "sources": make_index_field(None, below="features"),
    "units": OptionalField(make_finite_field(None, minimum=5e-324)),
    "scaler": OptionalField(SCALER),
    "bins": OptionalField(
        Record(
            KBinsDiscretizer,
            {"edges": ListField(make_float_field(None))},
            take=lambda discretizer: {"edges": discretizer.bin_edges_},
            make=_make_discretizer,
        )
    ),
    "one_hot": OptionalField(
        Record(
            OneHotEncoder,
            {
                "most": IntegerField(2),
                "levels": ListField(
                    ArrayField(np.int64, None, minimum=-1, below=2**26), "coded", min_length=1
                ),
                "rare": ListField(OptionalField(make_index_field(None)), "coded"),
            },
            take=lambda encoder: {
                "most": encoder.max_categories,
                "levels": encoder.categories_,
                "rare": encoder._infrequent_indices,
            },
            make=_make_one_hot_encoder,
        )
    ),
}


def _get_encoder_fields(converter: EncodingConverter) -> dict[str, Any]:
    encoder = converter.encoder
    encoder_fields = {name: getattr(encoder, f"_{name}") for name in _TABLE_ENCODER_FIELDS}
    encoder_fields["flagged"] = None if encoder._flags is None else encoder._flags.features_
    return encoder_fields | {"for_bayes": encoder.for_bayes, "gives_counts": encoder.gives_counts_}


def _get_converter_sizes(converter: InputConverter) -> dict[str, int]:
    return {"features": converter.schema.n_features, "columns": len(converter.get_source_columns())}


def _make_converter_record(converter_class: type, fields: dict[str, Any], **options: Any) -> Record:
    return Record(
        converter_class,
        {"schema": SCHEMA} | fields,
        sizes=_get_converter_sizes,
        is_shared=True,
        **options,
    )


INPUT_CONVERTER = UnionField(
    {
        "as_given": _make_converter_record(PassthroughConverter, {"keeps_frames": BOOLEAN}),
        "as_table": _make_converter_record(
            TableConverter,
            {"keeps_names": BOOLEAN},
            check=lambda converter: check_text_encoders(converter.schema),
        ),
        "encoded": _make_converter_record(
            EncodingConverter,
            {
                "for_bayes": BOOLEAN,
                "gives_counts": BOOLEAN,
                "flagged": OptionalField(make_index_field(None)),
            }
            | _TABLE_ENCODER_FIELDS,
            take=_get_encoder_fields,
            make=_make_encoding_converter,
        ),
    }
)
