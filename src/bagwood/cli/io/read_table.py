"""Read an entire file into a `ParsedTable`, inferring each column's type from all rows."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bagwood.cli.common.messages import NoRowsError, UserError, quote_list, quote_text
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.csv_dialect import ExpectedColumns
from bagwood.cli.io.formats import describe_source, open_table, translate_read_errors
from bagwood.cli.parsing.missing_values import MaskedTextColumn, MissingValueMasker
from bagwood.cli.parsing.parse_settings import ParseSettings
from bagwood.cli.parsing.parsed_table import (
    ParsedTable,
    find_column,
    get_column_type,
    normalize_name,
)
from bagwood.cli.parsing.row_batch import ReadRequest, RowBatch, TextColumn
from bagwood.cli.parsing.type_inference import TypeInferrer


def read_file(
    path: Path, options: ReadOptions, needed: Sequence[str] = (), verbatim: Sequence[str] = ()
) -> ParsedTable:
    """Read a table file, or standard input if `path` is `-`.

    `needed` names the target columns, which are checked before parsing. The `verbatim` columns are
    also returned unparsed, even if they are dropped.
    """
    expected = ExpectedColumns(needed, may_be_one_column=not needed)
    with translate_read_errors(path, options), open_table(path, options, expected) as reader:
        names = _select_column_names(reader.names, options.drop, needed)
        categorical = [find_column(reader.names, name) for name in options.categorical]
        verbatim_names = list(dict.fromkeys(find_column(reader.names, name) for name in verbatim))
        (batch,) = reader.iterate_batches(ReadRequest(names, categorical, verbatim_names))
    if not batch.n_rows:
        raise NoRowsError(f"{describe_source(path)} has column names but no rows.")

    parse_settings = ParseSettings(
        missing=list(options.missing), separator=reader.separator, header=reader.has_header
    )
    target_names = {find_column(names, name) for name in needed}
    columns, notes = _parse_columns(batch, options, categorical, target_names, parse_settings)
    notes = [*reader.notes, *batch.notes, *notes]
    return ParsedTable(
        describe_source(path), columns, notes, dataclasses.asdict(parse_settings), batch.verbatim
    )


def _select_column_names(names: list[str], drop: Sequence[str], needed: Sequence[str]) -> list[str]:
    dropped = {find_column(names, name) for name in drop}
    for name in needed:
        if find_column(names, name) in dropped:
            raise UserError(f"Column {quote_text(name)} is needed, so it can't be dropped.")
    if len(dropped) == len(names):
        raise UserError("Every column is dropped, so there is nothing to read.")
    return [name for name in names if name not in dropped]


def _parse_columns(
    batch: RowBatch,
    options: ReadOptions,
    categorical: list[str],
    target_names: set[str],
    parse_settings: ParseSettings,
) -> tuple[dict[str, np.ma.MaskedArray], list[str]]:
    """Return the typed columns and the notes, and record the choices in `parse_settings`."""
    masker = MissingValueMasker(options.missing)
    inferrer = TypeInferrer(options, parse_settings.separator)
    texts = {name: cells for name, cells in batch.columns.items() if isinstance(cells, TextColumn)}
    literal_names = {name for name, text in texts.items() if text.is_literal or name in categorical}
    masked_texts = {
        text_name: masker.mask_text(
            text_name, text, use_default_markers=text_name not in literal_names
        )
        for text_name, text in texts.items()
    }
    inferrer.resolve_decimal_mark(
        {
            text_name: masked_texts[text_name]
            for text_name in texts
            if text_name not in literal_names
        },
        batch.decimal,
    )

    columns = {}
    for name, cells in batch.columns.items():
        if not isinstance(cells, TextColumn):
            values = cells
            if np.ma.is_masked(cells):
                masker.record_marker(batch.null_marker, name)
        elif name in literal_names:
            values = masked_texts[name].to_categorical()
            parse_settings.as_written.append(name)
        elif name not in target_names and _are_booleans(masked_texts[name].values):
            # Parse as pandas does, so that the model also accepts a DataFrame of this file.
            values = masked_texts[name].expand_to_rows(
                np.array([value.lower() == "true" for value in masked_texts[name].values])
            )
        else:
            values = inferrer.infer_column(name, masked_texts[name], batch.locate_row)
            if values.dtype.kind == "f" and masked_texts[name].has_percentages():
                parse_settings.percent.append(name)
        if name in target_names and name not in categorical and values.dtype == object:
            values = _unify_labels(name, masked_texts[name], inferrer.notes)
        columns[name] = values = masker.mask_values(name, values, inferrer.decimal)
        parse_settings.kinds[name] = "booleans" if values.dtype == bool else get_column_type(values)
        if values.dtype.kind == "f" and (np.isinf(values.data) & ~values.mask).any():
            raise UserError(
                f"Column {quote_text(name)} holds infinite values. Correct them, "
                "or pass --missing=inf --missing=-inf to treat them as missing."
            )
    parse_settings.decimal, parse_settings.orders = inferrer.decimal, inferrer.orders
    unused_notes = [
        f"No cell holds {quote_text(marker)}, which --missing names."
        for marker in masker.get_unused_markers()
    ]
    return columns, [*inferrer.notes, *masker.iterate_new_notes(list(columns)), *unused_notes]


def _are_booleans(values: list[str]) -> bool:
    return len(values) <= 6 and {value.lower() for value in values} == {"true", "false"}


def _unify_labels(name: str, column: MaskedTextColumn, notes: list[str]) -> np.ma.MaskedArray:
    """Merge labels such as "Yes" and "yes" into their most frequent variant."""
    counts = np.bincount(column.text.codes + 1, minlength=len(column.is_known) + 1)[1:][
        column.is_known
    ]
    variants = defaultdict(list)
    for index in np.argsort(-counts, kind="stable"):
        variants[normalize_name(column.values[index])].append(column.values[index])
    unified = [variants[normalize_name(value)][0] for value in column.values]
    changes = {old: new for old, new in zip(column.values, unified, strict=True) if old != new}
    if not changes or len(variants) < 2:  # Merging would leave a single class.
        return column.to_categorical()
    notes.append(
        f"In {quote_text(name)}, read {quote_list(list(changes), limit=3)} as "
        f"{quote_list(list(changes.values()), limit=3)} (--categorical keeps them apart)."
    )
    return column._replace(values=unified).to_categorical()
