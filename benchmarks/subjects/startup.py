"""Time eight small fits as a whole process, with and without precompiled kernels."""

import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace

from harness import first_fits, report
from harness.timing import time_call

PROCESS_COUNT = 5


def run(options: Namespace) -> None:
    """Print a row for scikit-learn, and for bagwood with each state of the cache."""
    with tempfile.TemporaryDirectory() as portable, tempfile.TemporaryDirectory() as empty:
        compile_command = ["-m", "bagwood", "compile", "--portable", "--common"]
        precompile_seconds, _ = _run_python(compile_command, portable)
        rows = {"bagwood, nothing precompiled": _measure_process("bagwood", options.threads, empty)}
        rounds = [
            (
                _measure_process("scikit-learn", options.threads, empty),
                _measure_process("bagwood", options.threads, portable),
            )
            for _ in range(PROCESS_COUNT)
        ]
    peer, precompiled = (
        min(runs, key=lambda seconds: seconds["process"]) for runs in zip(*rounds, strict=True)
    )
    rows = {"scikit-learn": peer, "bagwood": precompiled} | rows
    report.print_table_header(
        "Start-up",
        "Seconds for a new process that fits and predicts eight models on 1,000 to 2,000 rows. "
        f"The first two rows are the best of {PROCESS_COUNT} alternating processes. bagwood has "
        f"the kernels of a source install, which took {precompile_seconds:.0f} s to compile.",
        ["Library", "Import", "Fits", "Of which compiling", "Process", "Times faster"],
    )
    for label, seconds in rows.items():
        speedup = report.format_ratio(peer["process"] / seconds["process"])
        report.print_row(label, *(f"{value:.2f}" for value in seconds.values()), speedup)
    report.print_targets(
        "Start-up", [("Whole process", peer["process"] / precompiled["process"], 2)]
    )


def _run_python(arguments: list[str], cache_directory: str) -> tuple[float, bytes]:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    return time_call(lambda: subprocess.check_output([sys.executable, *arguments], env=environment))


def _measure_process(library: str, thread_count: int, cache_directory: str) -> dict[str, float]:
    arguments = ["-P", first_fits.__file__, library, str(thread_count)]
    process_seconds, output = _run_python(arguments, cache_directory)
    return json.loads(output) | {"process": process_seconds}
