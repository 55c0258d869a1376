"""The process-wide field size limit of the `csv` module."""

import csv


def increase_csv_field_size_limit() -> None:
    """Allow fields of up to 2**31 - 1 characters: with a wrong separator, a line is one field.

    `main` calls this, and so must each Dask task that reads a file, as workers don't run `main`.
    """
    csv.field_size_limit(2**31 - 1)
