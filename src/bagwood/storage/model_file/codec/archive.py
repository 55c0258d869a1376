"""The model file's container: an uncompressed zip of JSON documents and flat .npy arrays."""

import json
import os
import re
import struct
import zipfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

POOL_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in (
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("float32", "float64"),
    )
}
MAX_JSON_BYTES = 2**28  # Parsed JSON takes many times as much memory.

_NPY_MAGIC = b"\x93NUMPY\x01\x00"
_NPY_HEADER = re.compile(
    rb"\{'descr': '(...)', 'fortran_order': False, 'shape': \((\d+),\), \} *\n"
)
_ZIP_ERRORS = zipfile.BadZipFile, EOFError, NotImplementedError, OverflowError, struct.error


def _get_physical_memory() -> float:
    """Return the size of physical memory in bytes, or infinity if it is unknown."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except AttributeError, ValueError, OSError:  # Not every platform reports it.
        return np.inf


class ArchiveWriter(zipfile.ZipFile):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, "w")

    def add_entry(self, name: str, chunks: Iterable[Any], size: int) -> None:
        """Write the entry `name` from `chunks`, which total `size` bytes."""
        # The timestamp is constant, so that equal models give identical files.
        entry = zipfile.ZipInfo(name)
        entry.file_size = size
        entry.external_attr = 0o644 << 16
        with self.open(entry, "w") as entry_file:
            entry_file.writelines(chunks)

    def add_json(self, name: str, content: Any) -> None:
        text = json.dumps(content, separators=(",", ":")).encode()
        self.add_entry(name, [text], len(text))

    def add_pool(self, dtype: str, arrays: Sequence[NDArray]) -> None:
        """Write the 1-D `arrays`, concatenated, as the entry `{dtype}.npy`."""
        stored_dtype = POOL_DTYPES[dtype]
        element_count = sum(map(len, arrays))
        text = (
            f"{{'descr': '{stored_dtype.str}', 'fortran_order': False, "
            f"'shape': ({element_count},), }}"
        )
        header = _NPY_MAGIC + struct.pack("<H", 118) + f"{text:117}\n".encode()
        chunks = [header, *(np.ascontiguousarray(array, stored_dtype).data for array in arrays)]
        self.add_entry(f"{dtype}.npy", chunks, len(header) + element_count * stored_dtype.itemsize)


class ArchiveReader:
    """Reads entries, after checking that their declared sizes fit in the file's `size`."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        if size > _get_physical_memory():
            raise ValueError(f"its {size:,} bytes are more than this machine's memory")
        try:
            self._zip = zipfile.ZipFile(file)
        except (*_ZIP_ERRORS, OSError) as error:
            raise ValueError(f"it is not a zip file, or is cut short ({error})") from error
        entries = self._zip.infolist()
        if any(
            entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1 for entry in entries
        ):
            raise ValueError("it has compressed or encrypted parts, which `save` never writes")
        declared_bytes = sum(max(entry.file_size, entry.compress_size) for entry in entries)
        if declared_bytes > size or not all(0 <= entry.header_offset < size for entry in entries):
            raise ValueError(f"its parts don't fit in its {size:,} bytes")

    def read_entry(self, name: str, max_bytes: float = np.inf) -> bytes:
        try:
            if (size := self._zip.getinfo(name).file_size) > max_bytes:
                raise ValueError(f"its {name} has {size:,} bytes, and the limit is {max_bytes:,}")
            return self._zip.read(name)
        except KeyError:
            raise ValueError(f"it has no {name}") from None
        except _ZIP_ERRORS as error:
            raise ValueError(f"its {name} is damaged ({error})") from error

    def read_json(self, name: str) -> dict[str, Any]:
        text = self.read_entry(name, MAX_JSON_BYTES)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its {name} is not JSON, or nests too deeply ({error})") from error
        if type(content) is not dict:
            raise ValueError(f"its {name} is not a JSON object")
        return content

    def read_pool(self, dtype: str) -> NDArray:
        """Return the entry `{dtype}.npy` as a read-only 1-D array."""
        stored_dtype = POOL_DTYPES[dtype]
        content = self.read_entry(f"{dtype}.npy")
        data_offset = len(_NPY_MAGIC) + 2 + int.from_bytes(content[8:10], "little")
        header = _NPY_HEADER.fullmatch(content, 10, data_offset)
        if not (
            content.startswith(_NPY_MAGIC) and header and header[1].decode() == stored_dtype.str
        ):
            raise ValueError(f"its {dtype}.npy is not a flat array of that type")
        if int(header[2]) * stored_dtype.itemsize != len(content) - data_offset:
            raise ValueError(f"its {dtype}.npy doesn't hold as many numbers as it states")
        return np.frombuffer(content, stored_dtype, offset=data_offset)
