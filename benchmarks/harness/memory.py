"""Read this process's resident memory, in bytes. Linux only: elsewhere the results are NaN."""

import ctypes
import gc
import math
import sys
from pathlib import Path


def get_resident_bytes() -> float:
    """Return the current resident set size."""
    return _read_status_bytes("VmRSS")


def get_peak_bytes() -> float:
    """Return the peak resident set size since `reset_peak`."""
    return _read_status_bytes("VmHWM")


def reset_peak() -> None:
    """Release freed memory to the OS, so that reuse is counted, and reset the peak."""
    gc.collect()
    if sys.platform == "linux":
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def _read_status_bytes(field: str) -> float:
    if sys.platform != "linux":
        return math.nan
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024
