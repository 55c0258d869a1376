"""Serialize a compiled kernel, and load it as a Python callable.

This uses private parts of Numba. tests/kernels/jit/ guards each upgrade.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import _dynfunc, config

_SEPARATOR = b"\0"


def serialize_machine_code(compile_result: Any) -> bytes:
    """Return the names of the wrapper and environment symbols, and then the object file."""
    if compile_result.environment.consts or compile_result.library.has_dynamic_globals:
        raise TypeError(
            f"Kernel {compile_result.fndesc.qualname} refers to Python objects or addresses of "
            "this process, so its machine code cannot be stored."
        )
    description = compile_result.fndesc
    symbols = description.llvm_cpython_wrapper_name.encode(), description.env_name.encode()
    return _SEPARATOR.join([*symbols, compile_result.library._get_compiled_object()])


def load_machine_code(payload: bytes, function: Callable[..., Any]) -> Callable[..., Any]:
    """Link the result of `serialize_machine_code` for `function`, and return its entry point.

    Each payload gets its own execution engine. In a shared one, a weak symbol could resolve to
    code for another CPU target, which passes vectors in other registers.
    """
    wrapper_symbol, environment_symbol, object_code = payload.split(_SEPARATOR, 2)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    module = llvm.parse_assembly("")
    engine = llvm.create_mcjit_compiler(module, machine, use_lmm=config.USE_LLVMLITE_MEMORY_MANAGER)
    engine.remove_module(module)  # Generating code for it would take longer than linking.
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()

    # Numba's wrapper requires a global pointer to an environment, even an empty one.
    environment = _dynfunc.Environment(function.__globals__)
    environment_address = engine.get_global_value_address(environment_symbol.decode())
    ctypes.c_void_p.from_address(environment_address).value = id(environment)
    return _dynfunc.make_function(
        sys.modules[function.__module__],
        function.__name__,
        "",
        engine.get_function_address(wrapper_symbol.decode()),
        environment,
        (engine,),  # Kept alive with the entry point.
    )
