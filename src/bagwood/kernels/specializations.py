"""List every kernel specialization that a public call can reach.

A *specialization* is a kernel with one of the signatures that its annotations declare. The *common*
ones serve every estimator and inspection function on dense tables, under any parameters but
`criterion="absolute_error"`. A source install compiles those.
"""

import importlib
import pkgutil
from collections.abc import Iterable
from typing import NamedTuple

from bagwood import kernels
from bagwood.kernels.common.table_access import CompressedMatrix
from bagwood.kernels.criteria.growth_context import AbsoluteError
from bagwood.kernels.jit.dispatcher import Kernel
from bagwood.kernels.jit.signatures import Signature
from bagwood.kernels.ranking.ranked_table import SparseRanks

_UNCOMMON_CLASSES = {AbsoluteError, CompressedMatrix, SparseRanks}


class Specialization(NamedTuple):
    kernel: Kernel
    signature: Signature


def list_specializations(common_only: bool = False) -> list[Specialization]:
    """Return them with the largest signatures first, since those take longest to compile."""
    specializations = [
        Specialization(kernel, signature)
        for kernel in _list_kernels()
        for signature in kernel.declared_signatures
        if not (common_only and _contains_uncommon_class(signature))
    ]
    return sorted(specializations, key=lambda entry: -len(repr(entry.signature)))


def _list_kernels() -> list[Kernel]:
    modules = [
        importlib.import_module(module_info.name)
        for module_info in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    ]
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, Kernel) and value.__module__ == module.__name__
    ]


def _contains_uncommon_class(numba_types: Iterable[object]) -> bool:
    return any(
        getattr(numba_type, "instance_class", None) in _UNCOMMON_CLASSES
        or _contains_uncommon_class(getattr(numba_type, "types", ()))
        for numba_type in numba_types
    )
