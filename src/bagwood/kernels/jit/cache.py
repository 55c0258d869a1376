"""Store machine code in content-addressed files.

A file's path is `ROOT/GENERATION/KERNEL-HASH.bin`. The *generation* is a hash of the kernel sources
and of the Python, Numba and llvmlite versions. The second hash covers the kernel, its signature,
the CPU target and the compiler options. So a path determines its content, and there is no index to
go stale or to lock. A file is written atomically and starts with a checksum. A file that cannot be
read is a cache miss, and one that cannot be written is skipped.
"""

import contextlib
import hashlib
import platform
import shutil
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import llvmlite
import numba
from numba.misc.appdirs import user_cache_dir

from bagwood.atomic_write import replace_atomically
from bagwood.kernels.jit.signatures import Signature
from bagwood.kernels.jit.targets import CpuTarget

_SOURCE_DIRECTORY = Path(__file__).absolute().parents[1]
SHIPPED_ROOT = _SOURCE_DIRECTORY.parent / "precompiled"  # Only the build hook fills it.

MAX_GENERATIONS = 4  # More than one, since several environments may share a cache.
_HASH_LENGTH = 24
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:_HASH_LENGTH]


def _compute_generation() -> str | None:
    """Return None in an installation without source files, whose changes cannot be detected."""
    sources = {
        path.relative_to(_SOURCE_DIRECTORY).as_posix(): hashlib.sha256(path.read_bytes()).digest()
        for path in _SOURCE_DIRECTORY.rglob("*.py")
        if path.is_file()  # An editor's lock file may be a dangling link.
    }
    python_abi = EXTENSION_SUFFIXES[0], platform.machine()
    versions = numba.__version__, llvmlite.__version__
    return _hash_values(sorted(sources.items()), python_abi, versions) if sources else None


_GENERATION = _compute_generation()


def list_cache_roots() -> list[Path]:
    """Return the directories that may be written to, in order of preference."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "bagwood-kernels")]
    user_root = Path(user_cache_dir("numba", appauthor=False), "bagwood-kernels")
    # Without a home directory, "~" stays unexpanded and would name a relative path.
    user_roots = [user_root] if user_root.is_absolute() else []
    return [_SOURCE_DIRECTORY / "__pycache__" / "bagwood-kernels", *user_roots]


def make_filename(module: str, name: str, signature: Signature, target: CpuTarget) -> str:
    """Return the name of the file for one specialization of the kernel `module.name`."""
    config = numba.config
    options = bool(config.BOUNDSCHECK), int(config.OPT), config.DEBUGINFO_DEFAULT, config.USING_SVML
    return f"{name}-{_hash_values(module, name, signature, target, options)}.bin"


def _compute_checksum(filename: str, payload: bytes) -> bytes:
    """Hash the path too, so that a file copied to another path is not loaded."""
    return hashlib.sha256(f"{_GENERATION}/{filename}".encode() + payload).digest()


def read_entry(filename: str, roots: Iterable[Path]) -> bytes | None:
    """Return the payload of the first intact file of this name under `roots`, or None."""
    if _GENERATION is None:
        return None
    for root in roots:
        with contextlib.suppress(OSError):
            content = (root / _GENERATION / filename).read_bytes()
            payload = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _compute_checksum(filename, payload):
                return payload
    return None


def write_entry(filename: str, payload: bytes, roots: Iterable[Path]) -> Path:
    """Write `payload` under the first writable root, and return that root.

    Raises OSError if there is none.
    """
    # After an upgrade, this process may have compiled modules of both releases.
    if _GENERATION is None or _compute_generation() != _GENERATION:
        raise OSError(f"The sources in {_SOURCE_DIRECTORY} are missing, or changed after import.")
    failure = OSError("There is no cache directory.")
    for root in roots:
        directory = root / _GENERATION
        try:
            directory.mkdir(parents=True, exist_ok=True)
            _remove_superseded_generations(directory)
            with replace_atomically(directory / filename) as temporary_path:
                temporary_path.write_bytes(_compute_checksum(filename, payload) + payload)
        except OSError as error:
            failure = OSError(error.errno, error.strerror, str(root))
        else:
            return root
    raise failure


def _remove_superseded_generations(current_directory: Path) -> None:
    """Keep `current_directory` and the most recently written others, MAX_GENERATIONS in all."""
    with contextlib.suppress(FileNotFoundError):  # Another process is removing them.
        generations = set(current_directory.parent.glob("[0-9a-f]" * _HASH_LENGTH))
        others = sorted(generations - {current_directory}, key=lambda path: -path.stat().st_mtime)
        for directory in others[MAX_GENERATIONS - 1 :]:
            shutil.rmtree(directory, ignore_errors=True)
