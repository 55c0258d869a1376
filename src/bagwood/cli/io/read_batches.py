"""Read a file of any size in batches for prediction, with the column types of training."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bagwood.cli.common.messages import NoRowsError, UserError, format_count, quote_list
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.csv_dialect import ExpectedColumns
from bagwood.cli.io.formats import describe_source, open_table, translate_read_errors
from bagwood.cli.parsing.parse_settings import ParseSettings
from bagwood.cli.parsing.parsed_table import ParsedTable, find_column, match_columns
from bagwood.cli.parsing.row_batch import ReadRequest, TableReader
from bagwood.cli.parsing.type_conversion import BatchConverter

if TYPE_CHECKING:
    from bagwood.data import Schema


@contextlib.contextmanager
def read_batches(
    path: Path,
    options: ReadOptions,
    schema: Schema,
    parse_settings: Any,
    verbatim: Sequence[str] = (),
    optional: Sequence[str] = (),
) -> Iterator[Iterator[ParsedTable]]:
    """Yield an iterator of non-empty tables, in row order, with `schema`'s columns and types.

    If the schema has no names, its columns are the file's, except dropped and verbatim ones.

    Parameters
    ----------
    parse_settings
        `ParsedTable.parse_settings` of the training file, or {}.
    verbatim, optional
        Columns for `ParsedTable.verbatim`. Those in `optional` may be absent from the file.
    """
    training_settings = ParseSettings.from_json(parse_settings)
    expected = ExpectedColumns(
        schema.column_names or (), training_settings.header, schema.n_features == 1
    )
    with contextlib.ExitStack() as stack:
        with translate_read_errors(path, options):
            reader = stack.enter_context(open_table(path, options, expected))
        verbatim_names = [find_column(reader.names, name) for name in verbatim]
        verbatim_names = list(
            dict.fromkeys([*verbatim_names, *match_columns(reader.names, optional).values()])
        )
        sources = _find_source_columns(
            reader.names, schema, options.drop, verbatim_names, describe_source(path)
        )
        converter = BatchConverter(schema, sources, training_settings, options, reader.separator)
        request = ReadRequest(
            list(sources.values()), converter.as_text, verbatim_names, streaming=True
        )
        yield stack.enter_context(
            contextlib.closing(_iterate_parsed_batches(path, options, reader, request, converter))
        )


def _iterate_parsed_batches(
    path: Path,
    options: ReadOptions,
    reader: TableReader,
    request: ReadRequest,
    converter: BatchConverter,
) -> Generator[ParsedTable]:
    source = describe_source(path)
    notes = reader.notes
    # Buffer one table, because the note on a footer may arrive after the last row.
    pending_table = None
    with translate_read_errors(path, options):
        for batch in reader.iterate_batches(request):
            notes += batch.notes
            if batch.n_rows:
                if pending_table:
                    yield pending_table
                columns, conversion_notes = converter.convert_batch(batch)
                reader.decimal = reader.decimal or converter.decimal
                pending_table = ParsedTable(
                    source, columns, notes + conversion_notes, {}, batch.verbatim
                )
                notes = []
    if not pending_table:
        raise NoRowsError(f"{source} has column names but no rows.")
    pending_table.notes.extend(notes)
    yield pending_table


def _find_source_columns(
    names: list[str],
    schema: Schema,
    drop: Sequence[str],
    verbatim_names: Sequence[str],
    source: str,
) -> dict[str, str]:
    """Map each of the model's column names to the matching name in the file's `names`."""
    if schema.column_names is None:
        dropped = {find_column(names, name) for name in drop}
        for excluded in dropped.union(verbatim_names), dropped:
            if (
                len(kept_names := [name for name in names if name not in excluded])
                == schema.n_features
            ):
                return {name: name for name in kept_names}
        raise UserError(
            f"The model takes {format_count(schema.n_features, 'column')} by position, as it was "
            f"fitted without names, but {source} has {len(kept_names):,}. Exclude the others "
            "with --drop."
        )
    sources = match_columns(names, schema.column_names)
    if missing_names := [name for name in schema.column_names if name not in sources]:
        raise UserError(
            f"The model needs {format_count(len(missing_names), 'column')} that {source} lacks: "
            f"{quote_list(missing_names)}. It has {quote_list(names)}."
        )
    return sources
