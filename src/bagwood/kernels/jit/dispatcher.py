"""Dispatch a kernel call to machine code: cached for the host, portable, or compiled now.

This uses private parts of Numba. tests/kernels/jit/ guards each upgrade.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from bagwood.compile_status import JitDisabledError, report_compilation
from bagwood.kernels.jit import cache
from bagwood.kernels.jit.machine_code import load_machine_code, serialize_machine_code
from bagwood.kernels.jit.signatures import Signature, accepts_arguments, list_signatures
from bagwood.kernels.jit.targets import CpuTarget, get_host_target, get_portable_target

_OPTIONS = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


class UndeclaredSignatureWarning(RuntimeWarning):
    """A kernel was called with types that its annotations omit, so no wheel has code for them."""


class Kernel(CPUDispatcher):
    """A compiled function that Python calls. Numba's C dispatcher handles all repeated calls."""

    def __init__(self, function: Callable[..., Any], pipeline_class: type) -> None:
        super().__init__(function, targetoptions=dict(_OPTIONS), pipeline_class=pipeline_class)
        self._entry_points: dict[Signature, Callable[..., Any]] = {}
        self._registered_types: set[Signature] = set()  # Those that the C dispatcher knows.

    def __reduce__(self) -> str:
        return self.py_func.__qualname__  # Pickled by name, like a function.

    @functools.cached_property
    def declared_signatures(self) -> list[Signature]:
        return list_signatures(self.py_func)

    def list_loaded_signatures(self) -> list[Signature]:
        return list(self._entry_points)

    def make_filename(self, signature: Signature, target: CpuTarget) -> str:
        return cache.make_filename(self.__module__, self.py_func.__name__, signature, target)

    def compile_machine_code(self, signature: Signature) -> bytes:
        """Compile for the host target, and return the payload of a cache file."""
        with global_compiler_lock:
            return serialize_machine_code(self._compiler.compile(signature, None))

    def _compile_for_args(self, *arguments: Any) -> Callable[..., Any]:
        """Return the entry point for `arguments`. Numba calls this once for each mix of types."""
        check_jit_enabled()
        argument_types = tuple(map(numba.typeof, arguments))
        with global_compiler_lock:
            signature = self._select_signature(argument_types)
            if signature not in self._entry_points:
                payload = self._load_or_compile(signature)
                self._entry_points[signature] = load_machine_code(payload, self.py_func)
            entry_point = self._entry_points[signature]
            # Another thread may have registered them, and a duplicate would be ambiguous.
            if argument_types not in self._registered_types:
                self._insert([each._code for each in argument_types], entry_point, False)
                self._registered_types.add(argument_types)
            return entry_point

    def _select_signature(self, argument_types: Signature) -> Signature:
        for signature in self.declared_signatures:
            if accepts_arguments(signature, argument_types):
                return signature
        warnings.warn(
            f"Kernel {self.py_func.__name__} is not precompiled for these arguments, because its "
            f"annotations do not declare their types: {argument_types}",
            UndeclaredSignatureWarning,
            stacklevel=3,
        )
        return argument_types

    def _load_or_compile(self, signature: Signature) -> bytes:
        if not self.__module__.startswith("bagwood.kernels."):
            return self.compile_machine_code(signature)  # The cache key omits its source.
        cache_roots = cache.list_cache_roots()
        for target in (get_host_target(), get_portable_target()):
            filename = self.make_filename(signature, target)
            if payload := cache.read_entry(filename, [*cache_roots, cache.SHIPPED_ROOT]):
                return payload
        with report_compilation():
            payload = self.compile_machine_code(signature)
        with contextlib.suppress(OSError):
            filename = self.make_filename(signature, get_host_target())
            cache.write_entry(filename, payload, cache_roots)
        return payload


def check_jit_enabled() -> None:
    """Raise JitDisabledError if Numba is set to interpret functions."""
    if numba.config.DISABLE_JIT:
        raise JitDisabledError(
            "bagwood's kernels cannot run as plain Python. Unset the environment variable "
            "NUMBA_DISABLE_JIT, or set it to 0."
        )
