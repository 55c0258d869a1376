"""Atomic file replacement: a failed write leaves the existing file unchanged."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` if the block raises no exception.

    The temporary file is in the target's directory. Symbolic links are followed. A device or a pipe
    cannot be replaced, so its own path is yielded.
    """
    if Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
        yield Path(path)
        return
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".bagwood-{secrets.token_hex(6)}.part")
    try:
        temporary_path.touch(exist_ok=False)
        if target_path.is_file():
            shutil.copymode(target_path, temporary_path)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        if str(error.filename) == str(temporary_path):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
