"""Compilation decorators: `kernel` for entry points, `inline_function` for what they call.

These depend on private Numba APIs. tests/kernels/jit/ checks them on each upgrade.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import compiler, imputils, types
from numba.core.registry import cpu_target
from numba.core.typing import templates

from bagwood.kernels.jit.dispatcher import Kernel
from bagwood.kernels.jit.pipeline import DeferredLibrary, KernelPipeline, NoUnrollPipeline

BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)

# In Numba, int(x) preserves an integer's type. This casts to int64, which annotations call `int`.
to_int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` as an entry point for Python. It releases the GIL and cannot allocate.

    Its annotations declare the signatures that are precompiled: see kernels/jit/signatures.py.
    """
    return Kernel(function, KernelPipeline)


def kernel_without_unrolling(function: Callable[..., Any]) -> Any:
    """Like `kernel`, but without loop unrolling or vectorization, so it compiles faster."""
    return Kernel(function, NoUnrollPipeline)


def register_primitive(function: Callable[..., Any], resolve_call: Callable[..., Any]) -> None:
    """Register `function` with Numba so that compiled code can call it.

    `resolve_call` takes the argument types. It returns the signature and a function that emits LLVM
    IR, or None if it does not support those types.
    """
    lowered_signatures = set()

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, argument_types: tuple[Any, ...], keyword_types: dict[str, Any]) -> Any:
            implementation = (
                None if keyword_types else resolve_call(*map(types.unliteral, argument_types))
            )
            if implementation is None:
                return None
            signature, emit_code = implementation
            if signature.args not in lowered_signatures:
                lowered_signatures.add(signature.args)
                imputils.lower_builtin(function, *signature.args)(emit_code)
                cpu_target.target_context.install_registry(imputils.builtin_registry)
            return signature

    templates.infer_global(function, types.Function(Template))


@functools.cache
def _compile_function(
    function: Callable[..., Any], argument_types: tuple[Any, ...], inline: bool
) -> Any:
    """Compile `function` for `argument_types`. Return its signature and an emitter of calls."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False
    flags.forceinline = inline
    flags.error_model = "numpy"
    target_context = cpu_target.target_context
    library = DeferredLibrary(target_context.codegen(), function.__name__)
    compile_result = compiler.compile_extra(
        cpu_target.typing_context,
        target_context,
        function,
        argument_types,
        None,
        flags,
        {},
        library,
        pipeline_class=KernelPipeline,
    )

    def emit_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.add_linking_libs([compile_result.library])
        if not inline:
            context.declare_function(builder.module, compile_result.fndesc).attributes.add(
                "noinline"
            )
        return context.call_internal(builder, compile_result.fndesc, signature, args)

    return compile_result.signature, emit_call


def inline_function(function: Callable[..., Any], inline: bool = True) -> Any:
    """Make `function` callable from compiled code only, with positional arguments.

    As with `functools.singledispatch`, `@name.register(SomeTuple)` adds an overload. It is selected
    when the first argument is that named tuple, or has a field of that type. If several fields
    match, the last one wins. Only the overloads that a fit needs are compiled.
    """
    overloads: dict[type, Callable[..., Any]] = {}

    def resolve_call(*argument_types: Any) -> Any:
        candidate_types = argument_types[0], *reversed(getattr(argument_types[0], "types", ()))
        tuple_classes = (
            getattr(candidate_type, "instance_class", object) for candidate_type in candidate_types
        )
        overload = next(
            (overloads[tuple_class] for tuple_class in tuple_classes if tuple_class in overloads),
            function,
        )
        # Signed integers of every width share one specialization.
        widened_types = (
            types.intp if candidate_type in types.signed_domain else candidate_type
            for candidate_type in argument_types
        )
        return _compile_function(overload, tuple(widened_types), inline)

    def register(*tuple_classes: type) -> Callable[..., Any]:
        def add_overload(overload: Callable[..., Any]) -> Callable[..., Any]:
            overloads.update(dict.fromkeys(tuple_classes, overload))
            return overload

        return add_overload

    register_primitive(function, resolve_call)
    function.register = register  # type: ignore[attr-defined]
    return function


def noinline_function(function: Callable[..., Any]) -> Any:
    """Like `inline_function`, but not inlined: one copy for all call sites compiles faster.

    Use it for long functions that have several call sites and run infrequently.
    """
    return inline_function(function, inline=False)
