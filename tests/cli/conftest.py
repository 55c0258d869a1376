import pytest

from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io import csv_reader
from bagwood.cli.io.read_table import read_file


@pytest.fixture(params=["split", "scanned"])
def read_csv(request, tmp_path, monkeypatch):
    """Write `text` to a file, parse it with the CLI's reader, and return (columns, notes).

    Each test runs with both the small-file parser and the large-file parser.
    """
    monkeypatch.setattr(
        csv_reader, "MIN_DUCKDB_CHARACTERS", 1 if request.param == "scanned" else 2**62
    )

    def read(text, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        parsed_table = read_file(path, ReadOptions(**options))
        columns = {name: values.tolist() for name, values in parsed_table.columns.items()}
        return columns, " ".join(parsed_table.notes)

    return read
