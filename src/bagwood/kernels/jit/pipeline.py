"""Numba's compiler pipeline, without the passes and repeated work that kernels do not need.

This depends on private Numba APIs. tests/kernels/jit/ checks them on each upgrade.
"""

import functools
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen, compiler, typed_passes, untyped_passes

_CPYTHON_WRAPPER_PREFIX = "_ZN7cpython"  # Name prefix of a kernel's argument unboxer.


class _KernelLibrary(codegen.JITCodeLibrary):
    """A code library that links and optimizes a kernel once, together with all its callees."""

    transforms_loops: bool

    def add_linking_library(self, library: Any) -> None:
        """Add `library` before its callees, because the linker drops unreferenced functions."""
        super().add_linking_library(library)
        if isinstance(library, DeferredLibrary):
            self._linking_libraries.extend(dict.fromkeys(library._linking_libraries))

    def _optimize_functions(self, module: Any) -> None:
        """Run only cleanup passes on `module`, which is about to be inlined into its callers."""
        module.data_layout = self._codegen._data_layout
        pass_manager = llvm.create_new_module_pass_manager()
        pass_manager.add_sroa_pass()
        pass_manager.add_simplify_cfg_pass()
        pass_manager.run(module, self._codegen._pass_builder())
        for function in module.functions:
            if function.name.startswith(_CPYTHON_WRAPPER_PREFIX):  # Long, and mostly CPython calls.
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.loop_unrolling = self.transforms_loops
        options.slp_vectorization = False
        pass_builder = llvm.create_pass_builder(self._codegen._tm, options)
        pass_builder.getModulePassManager().run(self._final_module, pass_builder)


class DeferredLibrary(_KernelLibrary):
    """The code of an `inline_function`, which is linked and optimized only as part of a kernel.

    By default Numba does both for each function, and again for each of its transitive callers.
    """

    def finalize(self) -> None:
        self._finalized = True


class _CachingTypingContext:
    """A proxy for Numba's typing context that memoizes the resolution of positional calls."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, argument_types: Any, keyword_types: Any) -> Any:
        if keyword_types:
            return self._context.resolve_function_type(function, argument_types, keyword_types)
        return _resolve_call_type(self._context, function, tuple(argument_types))


@functools.cache
def _resolve_call_type(context: Any, function: Any, argument_types: tuple[Any, ...]) -> Any:
    return context.resolve_function_type(function, argument_types, {})


class KernelPipeline(compiler.CompilerBase):
    """Numba's nopython pipeline, without the passes for features that kernels do not use."""

    transforms_loops = True
    _UNUSED_PASSES = (
        untyped_passes.WithLifting,
        untyped_passes.InlineClosureLikes,
        untyped_passes.RewriteSemanticConstants,
        untyped_passes.RewriteDynamicRaises,
        untyped_passes.MakeFunctionToJitFunction,
        untyped_passes.InlineInlinables,
        untyped_passes.FindLiterallyCalls,
        untyped_passes.LiteralUnroll,
        untyped_passes.LiteralPropagationSubPipelinePass,
        typed_passes.InlineOverloads,
        typed_passes.NopythonRewrites,
        typed_passes.NoPythonSupportedFeatureValidation,
        typed_passes.IRLegalization,  # Inserts `del` statements, needed only for refcounting.
    )

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.typingctx = _CachingTypingContext(state.typingctx)
        if state.library is None:
            state.library = _KernelLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.transforms_loops = self.transforms_loops
            state.library.enable_object_caching()
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [
            pass_entry for pass_entry in pipeline.passes if pass_entry[0] not in self._UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class NoUnrollPipeline(KernelPipeline):
    """A `KernelPipeline` with LLVM's loop unrolling and loop vectorization disabled."""

    transforms_loops = False
