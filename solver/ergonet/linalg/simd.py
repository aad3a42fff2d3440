"""Emit vector instructions that numba's auto-vectoriser does not generate. Bounds are not checked.

Vectors may be wider than the processor's registers; LLVM splits them. Arrays must be contiguous,
and are indexed as if flattened.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ..runtime.buffers import LINE_BYTES

_njit: Any = partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)
compile_kernel = _njit(cache=True, nogil=True)
compile_inline = _njit(no_cpython_wrapper=True)  # Callable only from kernels; cached with them.
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class ArrayArgument:
    """A pointer into an array argument of an intrinsic. Indices are integers or LLVM values."""

    def __init__(self, builder: Any, pointer: Any, element_type: Any, itemsize: int) -> None:
        self.builder, self.pointer = builder, pointer
        self.element_type, self.itemsize = element_type, itemsize

    def offset_by(self, *offsets: Any) -> ArrayArgument:
        """Return the pointer advanced by the sum of `offsets` elements."""
        pointer = self.pointer
        for offset in offsets:
            index = _INT64(offset) if isinstance(offset, int) else offset
            pointer = self.builder.gep(pointer, [index])
        return ArrayArgument(self.builder, pointer, self.element_type, self.itemsize)

    def __getitem__(self, index: Any) -> Any:
        return self.builder.load(self.offset_by(index).pointer)

    def load(self, lane_count: int) -> Any:
        vector_type = ir.VectorType(self.element_type, lane_count)
        return self.builder.load(self._cast_pointer(vector_type), align=1)

    def store(self, vector: Any) -> None:
        self.builder.store(vector, self._cast_pointer(vector.type), align=1)

    def store_nontemporal(self, vector: Any) -> None:
        """Store an aligned vector, bypassing the caches, which avoids reading its line first.

        It may be visible to other threads only after `emit_store_fence`.
        """
        alignment = min(vector.type.count * self.itemsize, LINE_BYTES)
        store = self.builder.store(vector, self._cast_pointer(vector.type), align=alignment)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([_INT32(1)]))

    def prefetch(self) -> None:
        """Prefetch this cache line. The address may be invalid."""
        address = self._cast_pointer(ir.IntType(8))
        signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        callee = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        self.builder.call(callee, [address, _INT32(0), _INT32(2), _INT32(1)])  # read, L2, data

    def _cast_pointer(self, pointee_type: Any) -> Any:
        return self.builder.bitcast(self.pointer, pointee_type.as_pointer())


class Variable:
    """A mutable value for use across loops and branches. LLVM promotes it to registers."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.pointer = cgutils.alloca_once(builder, value.type)
        self.set(value)

    def get(self) -> Any:
        return self.builder.load(self.pointer)

    def set(self, value: Any) -> None:
        self.builder.store(value, self.pointer)


class VectorBuilder:
    """Vector operations and control flow on top of llvmlite's `IRBuilder`, which is `builder`."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def create_variable(self, value: Any) -> Variable:
        return Variable(self.builder, value)

    def create_constant(self, array: ArrayArgument, lane_count: int, value: float) -> Any:
        """Return a vector of `value`, with the element type of `array`."""
        return ir.VectorType(array.element_type, lane_count)([value] * lane_count)

    def broadcast(self, scalar: Any, lane_count: int) -> Any:
        return self.shuffle([0] * lane_count, self.pack_scalars([scalar]))

    def pack_scalars(self, scalars: list[Any]) -> Any:
        vector = ir.VectorType(scalars[0].type, len(scalars))(None)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar, _INT32(lane))
        return vector

    def flush_to_zero(self, thresholds: Any, vector: Any) -> Any:
        """Return `vector` with zero in each lane whose magnitude is at most its threshold."""
        signature = ir.FunctionType(vector.type, [vector.type])
        name = f"llvm.fabs.v{vector.type.count}{vector.type.element.intrinsic_name}"
        fabs = cgutils.get_or_insert_function(self.builder.module, signature, name)
        is_above = self.builder.fcmp_ordered(">", self.builder.call(fabs, [vector]), thresholds)
        return self.builder.select(is_above, vector, vector.type(None))

    def shuffle(self, lanes: list[int], left: Any, right: Any = None) -> Any:
        """Return the `lanes` of `left`, or of the concatenation of `left` and `right`."""
        mask = ir.VectorType(_INT32, len(lanes))(lanes)
        return self.builder.shuffle_vector(left, left if right is None else right, mask)

    def convert_precision(self, vector: Any, array: ArrayArgument) -> Any:
        """Return `vector` in the precision of `array`."""
        convert = self.builder.fpext if array.itemsize == 8 else self.builder.fptrunc
        return convert(vector, ir.VectorType(array.element_type, vector.type.count))

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        product = self.builder.fmul(left, right, flags=["contract"])
        return self.builder.fadd(addend, product, flags=["contract"])

    def if_any_bit(self, bits: Any, mask: Any) -> Any:
        """Return a context whose emitted code runs only if ``bits & mask`` is nonzero."""
        masked = self.builder.and_(bits, bits.type(mask) if isinstance(mask, int) else mask)
        return self.builder.if_then(cgutils.is_not_null(self.builder, masked))

    @contextmanager
    def emit_loop(self, start: int, stop: Any, step: int = 1) -> Iterator[Any]:
        """Yield the index of a loop. Unrolling is disabled, because the bodies are already long."""
        builder, module = self.builder, self.builder.module
        with cgutils.for_range_slice(builder, _INT64(start), stop, _INT64(step)) as (index, _):
            yield index
            last_block = builder.block
        hints = ir.MDValue(module, [], name=str(len(module.metadata)))
        hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])
        last_block.terminator.set_metadata("llvm.loop", hints)


def define_intrinsic(emit: Callable[..., None]) -> Any:
    """Turn ``emit(code, *arguments)`` into an intrinsic that kernels call with a tuple of those.

    `code` is a `VectorBuilder`. Arrays arrive as `ArrayArgument`, and integers as 64-bit values.
    """

    def resolve_types(typing_context: Any, argument_types: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> None:
            values = cgutils.unpack_tuple(builder, operands[0])
            convert = partial(_convert_argument, context, builder)
            emit(VectorBuilder(builder), *map(convert, argument_types, values, strict=False))

        return numba.void(argument_types), generate_code

    return intrinsic(resolve_types)


def _convert_argument(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, numba.types.Array):
        pointer = context.make_array(numba_type)(context, builder, value).data
        element_type = context.get_data_type(numba_type.dtype)
        return ArrayArgument(builder, pointer, element_type, context.get_abi_sizeof(element_type))
    if isinstance(numba_type, numba.types.Float):
        return value
    return context.cast(builder, value, numba_type, numba.int64)


@define_intrinsic
def emit_store_fence(code: VectorBuilder) -> None:
    """Complete all earlier stores."""
    code.builder.fence("seq_cst")
