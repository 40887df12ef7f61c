"""From LLVM's text to machine code in this process, by way of the disk cache."""

import os
import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from bngraph.backends.cpu.host import Host, this_host
from bngraph.errors import BackendError
from bngraph.support.cache import DiskCache, cache_key

ENTRY = "bngraph_kernel"
# The code is vector code already, so the full pipeline would only cost time.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg")

_addresses: dict[str, int] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit a compiler that another thread is in the middle of.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _machine(host: Host) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(sorted(host.features))
    target = llvm.Target.from_triple(host.triple)
    return target.create_target_machine(host.cpu, features, opt=1, jit=True)


_shared_machine = cache(_machine)


def _optimised(text: str, host: Host) -> Any:
    machine, module = _shared_machine(host), llvm.parse_assembly(text)
    module.triple, module.data_layout = host.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def object_code(text: str, host: Host) -> bytes:
    return bytes(_shared_machine(host).emit_object(_optimised(text, host)))


def assembly(text: str, host: Host) -> str:
    return str(_shared_machine(host).emit_assembly(_optimised(text, host)))


@cache
def _engine() -> Any:
    llvm.check_jit_execution()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(this_host()))


def load(text: str, host: Host) -> int:
    """The address of the text's function `ENTRY`, which stays loaded for good."""
    key = cache_key(text, host.triple, host.cpu, sorted(host.features), llvm.llvm_version_info)
    with _lock:
        if key not in _addresses:
            name, stored = f"{ENTRY}_{key[:24]}", DiskCache("cpu")
            try:
                engine = _engine()
                if (code := stored.read(key)) is None:
                    code = object_code(text.replace(ENTRY, name), host)
                    stored.write(key, code)
            except (OSError, RuntimeError) as error:
                raise BackendError(f"LLVM cannot compile kernels here: {error}") from error
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[key] = engine.get_function_address(name)
        return _addresses[key]
