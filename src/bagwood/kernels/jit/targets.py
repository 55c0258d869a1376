"""The CPUs that kernels are compiled for.

The *host* target is this CPU, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name. The
*portable* target is the one that wheels are compiled for. Loading machine code checks no CPU
feature, so a process must load code for these two targets only.
"""

import functools
from typing import NamedTuple

from numba.core.registry import cpu_target


class CpuTarget(NamedTuple):
    """A CPU in LLVM's terms."""

    name: str
    features: str  # Comma-separated. "+" enables a feature and "-" disables it.


BASELINE = CpuTarget("generic", "")
X86_64_V3 = CpuTarget(
    "x86-64-v3",
    "+avx,+avx2,+bmi,+bmi2,+crc32,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,"
    "+sse3,+sse4.1,+sse4.2,+ssse3,+xsave",
)


@functools.cache
def get_host_target() -> CpuTarget:
    """Return the target that this process compiles for."""
    _, name, features = cpu_target.target_context.codegen().magic_tuple()
    return CpuTarget(name, features)


@functools.cache
def get_portable_target() -> CpuTarget:
    """Return x86-64-v3 if the host has all its features, or else the architecture's baseline.

    A host with x86-64-v3 never loads baseline code, which is slower than compiling once.
    """
    host_features = set(get_host_target().features.split(","))
    return X86_64_V3 if host_features.issuperset(X86_64_V3.features.split(",")) else BASELINE
