"""The LLVM vector operations, compared with their Python reference versions."""

import numpy as np
import pytest
from llvmlite import binding

from codetok.kernels.jit import kernel
from codetok.kernels.native.compiler import build_llvm_module
from codetok.kernels.simd import (
    bit_count,
    bit_length,
    copy_int32x4,
    copy_vector,
    count_trailing_zeros,
    load_uint64,
    match_ignoring_case,
    match_range,
    prefetch,
    reduce_min_int32x16,
)


def run_all_operations(data, values, results):
    prefetch(data, 0)
    copy_vector(data, 64, data, 0)
    copy_int32x4(values, 0, values, 16)
    mask = match_range(data, 64, results[0], results[1])
    results[2], results[3], results[4] = (
        count_trailing_zeros(mask),
        bit_length(mask),
        bit_count(mask),
    )
    results[5] = match_ignoring_case(data, 3, 97)
    results[6] = np.int64(load_uint64(data, 1) >> np.uint64(1))
    results[7] = reduce_min_int32x16(values, 2)


def test_each_intrinsic_matches_its_python_version():
    compiled, rng = kernel(run_all_operations), np.random.default_rng(1)
    for _ in range(300):
        data = rng.integers(0, 256, 128, np.uint8)
        actual = data, rng.integers(-99, 99, 20, np.int32), np.sort(rng.integers(0, 256, 8))
        expected = [array.copy() for array in actual]
        compiled(*actual)
        run_all_operations(*expected)
        assert [array.tolist() for array in actual] == [array.tolist() for array in expected]


@pytest.mark.parametrize(
    ("triple", "cpu"),
    [("aarch64-unknown-linux-gnu", "generic"), ("x86_64-unknown-linux-gnu", "x86-64")],
)
def test_vector_operations_compile_for_other_processors(triple, cpu):
    type_descriptor = (tuple, ("|u1", 1, "C"), ("<i4", 1, "C"), ("<i8", 1, "C"))
    module = build_llvm_module(run_all_operations, type_descriptor)
    assert "llvm.x86" not in str(module)
    assert "llvm.aarch64" not in str(module)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    module.triple, module.data_layout = triple, str(machine.target_data)
    assert machine.emit_object(module).startswith(b"\x7fELF")
