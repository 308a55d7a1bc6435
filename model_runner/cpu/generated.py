"""Compiles a format's tiles and restorer for this processor, and keeps the machine code on disk."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.jit import FOLDER, Array
from model_runner.cpu.layout import FLOAT_BITS, Format
from model_runner.cpu.products import SharedCode
from model_runner.cpu.restorer import Restorer
from model_runner.cpu.tile import Tile
from model_runner.cpu.winograd import WinogradTile
from model_runner.disk_cache import kept


def tile_addresses(instructions: InstructionSet, form: Format) -> Array:
    """Entry r - 1 is the tile of r rows. `products.py` is its only caller."""
    address = _engine(instructions, form).get_function_address
    return np.array([address(f"tile{rows}") for rows in _heights(instructions, form)], np.int64)


def shared_code(instructions: InstructionSet, form: Format) -> SharedCode:
    crossed = Format(16, crossed=instructions.winograd_rows > 0)
    restorer = _engine(instructions, form).get_function_address("restore") if _restored(form) else 0
    return SharedCode(tile_addresses(instructions, crossed), restorer)


def _restored(form: Format) -> bool:
    return form.whole and form.bits < 16


def _heights(instructions: InstructionSet, form: Format) -> range:
    plain = {16: instructions.rows.int16, FLOAT_BITS: instructions.rows.floats}.get(form.bits, instructions.rows.codes)
    return range(1, (instructions.winograd_rows if form.crossed else plain) + 1)


@cache  # the engine owns the machine code
def _engine(instructions: InstructionSet, form: Format) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(processor, features, opt=3, jit=True)
    causes = llvm.llvm_version_info, processor, features, instructions.name, form
    code = kept(FOLDER, causes, lambda: machine.emit_object(format_module(instructions, form, machine)))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def format_module(instructions: InstructionSet, form: Format, machine: Any) -> Any:
    source = ir.Module()
    source.triple = machine.triple
    for rows in _heights(instructions, form):
        (WinogradTile if form.crossed else Tile)(source, instructions, form, rows).emit()
    if _restored(form):
        Restorer(source, instructions, form).emit()
    module = llvm.parse_assembly(str(source))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables become registers; the loops are already as they should be
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
