"""The operations of `simd` in portable LLVM IR, which LLVM lowers to AVX2, SSE2 or NEON."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from codetok.kernels.arrays import VECTOR_BYTES

_I1, _I8, _I32, _I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
_VECTOR = ir.VectorType(_I8, VECTOR_BYTES)


def _define_intrinsic(result_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Define an intrinsic from `emit(builder, *arguments)`. Integers are cast to int64."""

    def define(emit: Callable[..., Any]) -> Any:
        def resolve_signature(typing_context: Any, *argument_types: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = zip(argument_types, cgutils.unpack_tuple(builder, packed[0]), strict=True)
                arguments = [
                    _ArrayArgument(context, builder, value_type, value)
                    if isinstance(value_type, types.Array)
                    else context.cast(builder, value, value_type, types.int64)
                    for value_type, value in values
                ]
                return emit(builder, *arguments) or context.get_dummy_value()

            return result_type(types.StarArgTuple.from_types(argument_types)), generate

        resolve_signature.__name__ = emit.__name__
        return intrinsic(resolve_signature)

    return define


class _ArrayArgument:
    def __init__(self, context: Any, builder: Any, value_type: Any, value: Any) -> None:
        self.context, self.builder = context, builder
        self.fields = context.make_array(value_type)(context, builder, value)

    def get_pointer(self, index: Any, pointee: Any, width: int) -> Any:
        """Return a pointer to `width` items at `index`, bounds-checked under NUMBA_BOUNDSCHECK."""
        if self.context.enable_boundscheck:
            for bound in (index, self.builder.add(index, _I64(width - 1))):
                cgutils.do_boundscheck(self.context, self.builder, bound, self.fields.nitems)
        return self.builder.bitcast(
            self.builder.gep(self.fields.data, [index]), pointee.as_pointer()
        )


def _call_llvm_intrinsic(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def _broadcast_byte(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), builder.trunc(value, _I8), _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, VECTOR_BYTES)(None))


@_define_intrinsic(types.int64)
def match_range(builder: Any, data: _ArrayArgument, offset: Any, low: Any, high: Any) -> Any:
    vector = builder.load(data.get_pointer(offset, _VECTOR, VECTOR_BYTES), align=1)
    above_low = builder.sub(vector, _broadcast_byte(builder, low))
    width = _broadcast_byte(builder, builder.sub(high, low))
    return builder.bitcast(builder.icmp_unsigned("<=", above_low, width), _I64)


@_define_intrinsic(types.int64)
def match_ignoring_case(builder: Any, data: _ArrayArgument, offset: Any, byte: Any) -> Any:
    vector = builder.load(data.get_pointer(offset, _VECTOR, VECTOR_BYTES), align=1)
    folded = builder.or_(vector, _broadcast_byte(builder, _I64(0x20)))
    return builder.bitcast(
        builder.icmp_unsigned("==", folded, _broadcast_byte(builder, byte)), _I64
    )


@_define_intrinsic(types.uint64)
def load_uint64(builder: Any, data: _ArrayArgument, offset: Any) -> Any:
    return builder.load(data.get_pointer(offset, _I64, 8), align=1)


@_define_intrinsic(types.none)
def copy_vector(
    builder: Any, target: _ArrayArgument, target_offset: Any, source: _ArrayArgument, offset: Any
) -> None:
    vector = builder.load(source.get_pointer(offset, _VECTOR, VECTOR_BYTES), align=1)
    builder.store(vector, target.get_pointer(target_offset, _VECTOR, VECTOR_BYTES), align=1)


@_define_intrinsic(types.none)
def copy_int32x4(
    builder: Any, target: _ArrayArgument, target_offset: Any, source: _ArrayArgument, offset: Any
) -> None:
    vector_type = ir.VectorType(_I32, 4)
    builder.store(
        builder.load(source.get_pointer(offset, vector_type, 4), align=4),
        target.get_pointer(target_offset, vector_type, 4),
        align=4,
    )


@_define_intrinsic(types.int64)
def reduce_min_int32x16(builder: Any, values: _ArrayArgument, offset: Any) -> Any:
    vector = builder.load(values.get_pointer(offset, ir.VectorType(_I32, 16), 16), align=4)
    return builder.sext(
        _call_llvm_intrinsic(builder, "llvm.vector.reduce.smin.v16i32", _I32, vector), _I64
    )


@_define_intrinsic(types.int64)
def count_trailing_zeros(builder: Any, mask: Any) -> Any:
    return _call_llvm_intrinsic(builder, "llvm.cttz.i64", _I64, mask, _I1(0))


@_define_intrinsic(types.int64)
def bit_length(builder: Any, mask: Any) -> Any:
    return builder.sub(_I64(64), _call_llvm_intrinsic(builder, "llvm.ctlz.i64", _I64, mask, _I1(0)))


@_define_intrinsic(types.int64)
def bit_count(builder: Any, mask: Any) -> Any:
    return _call_llvm_intrinsic(builder, "llvm.ctpop.i64", _I64, mask)


@_define_intrinsic(types.none)
def prefetch(builder: Any, array: _ArrayArgument, index: Any) -> None:
    address = builder.bitcast(builder.gep(array.fields.data, [index]), _I8.as_pointer())
    _call_llvm_intrinsic(
        builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1)
    )
