"""Register tiles for Numba: a few rows of SIMD lanes, held and computed on as one value.

Numba cannot keep a block of accumulators in registers, and has no int8 dot product or 16-bit floats.
This file adds them. It is the only one that knows LLVM or an instruction set; the kernels are plain loops over tiles.

Tiles support `+ - * /`. A one-row tile or a number is broadcast. No access is bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

from submeter.engine.cpu.jit import intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_HAS_AVX512 = "+avx512bw" in _FEATURES
_HAS_VNNI = ("+avx512vnni" if _HAS_AVX512 else "+avxvnni") in _FEATURES
_REGISTER_LANES = 16 if _HAS_AVX512 else 8

LANES = 64 if _HAS_AVX512 else 16
ROW_BYTES = 4 * LANES
ROWS = 6
"""The most rows for which a tile and its operands fit in the registers."""
DOT_DEPTH = 4 if _HAS_VNNI else 2
"""How many products `dot` adds to each lane."""
ACTIVATION_DTYPE = np.int8 if _HAS_VNNI else np.int16
"""What `dot` multiplies weight bytes with. Without VNNI, 16 bits cost no more than 8 and cannot saturate."""

# Numba has neither 16-bit float, so arrays carry their bits under an integer type.
FLOAT16 = np.int16
BFLOAT16 = np.uint16

_F32, _I32 = ir.FloatType(), ir.IntType(32)
Rows = list[Any]
Typed = tuple[Any, Callable[..., Any]]


class Tile(types.Type):  # type: ignore[misc]
    def __init__(self, rows: int, lanes: int = LANES, element: Any = _F32) -> None:
        self.rows, self.lanes, self.row = rows, lanes, ir.VectorType(element, lanes)
        super().__init__(f"Tile({rows}, {lanes}, {element})")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.row, tile.rows))


class _Emitter:
    """The LLVM idioms that the intrinsics share."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.ir = context, builder

    def call(self, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
        value_type = ir.FunctionType(result, [arg.type for arg in args])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, value_type, name), args, fastmath=fastmath)

    def math(self, name: str, *args: Any) -> Any:
        return self.call(f"llvm.{name}.v{args[0].type.count}f32", args[0].type, *args)

    def reduce(self, name: str, row: Any, *start: Any) -> Any:
        function = f"llvm.vector.reduce.{name}.v{row.type.count}f32"
        return self.call(function, _F32, *start, row, fastmath=("reassoc", "nnan", "nsz"))

    def shuffle(self, lanes: Any, first: Any, second: Any = None) -> Any:
        mask = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
        return self.ir.shuffle_vector(first, second or first, mask)

    def splat(self, scalar: Any, lanes: int) -> Any:
        return self.shuffle([0] * lanes, self.ir.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _I32(0)))

    def rows(self, value: Any, value_type: Any, like: Tile) -> Rows:
        if isinstance(value_type, Tile):
            return [self.ir.extract_value(value, row % value_type.rows) for row in range(like.rows)]
        return [self.splat(self.context.cast(self.ir, value, value_type, types.float32), like.lanes)] * like.rows

    def address(self, array: Any, value_type: Any, index: Any, index_type: Any, row_offset: int = 0) -> Any:
        """The address of `array[index]`, moved `row_offset` along the first axis."""
        parts = zip(cgutils.unpack_tuple(self.ir, index), index_type, strict=True)
        indexes = [self.context.cast(self.ir, part, part_type, types.intp) for part, part_type in parts]
        indexes[0] = self.ir.add(indexes[0], indexes[0].type(row_offset))
        view = self.context.make_array(value_type)(self.context, self.ir, array)
        return cgutils.get_item_pointer(self.context, self.ir, value_type, view, indexes)

    def read(self, address: Any, value_type: Any) -> Any:
        return self.ir.load(self.ir.bitcast(address, value_type.as_pointer()), align=1, typ=value_type)

    def widen(self, address: Any, dtype: Any, lanes: int) -> Any:
        floats = ir.VectorType(_F32, lanes)
        if dtype == types.int16:
            return self.ir.fpext(self.read(address, ir.VectorType(ir.HalfType(), lanes)), floats)
        if dtype == types.int8:
            return self.ir.sitofp(self.read(address, ir.VectorType(ir.IntType(8), lanes)), floats)
        if dtype == types.uint16:
            bits = self.ir.zext(self.read(address, ir.VectorType(ir.IntType(16), lanes)), ir.VectorType(_I32, lanes))
            return self.ir.bitcast(self.ir.shl(bits, self.splat(_I32(16), lanes)), floats)
        return self.read(address, floats)

    def align_stack(self) -> None:
        """Otherwise each spilled register straddles two cache lines. LLVM aligns the stack for a live variable."""
        variable = cgutils.alloca_once(self.ir, _I32)
        variable.align = 64
        self.ir.asm(ir.FunctionType(ir.VoidType(), [variable.type]), "", "r", [variable], side_effect=True)

    def write(self, address: Any, vector: Any) -> None:
        self.ir.store(vector, self.ir.bitcast(address, vector.type.as_pointer()), align=1)


def _define_intrinsic(result: Any, value_types: tuple[Any, ...], body: Callable[..., Any]) -> Typed:
    """An intrinsic's signature and code. A `body` that makes a tile returns its rows."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = body(_Emitter(context, builder), *args)
        return cgutils.pack_array(builder, value) if isinstance(result, Tile) else value

    return result(*value_types), generate


def _define_lanewise(value_types: tuple[Any, ...], body: Callable[..., Any]) -> Typed:
    like = max((value_type for value_type in value_types if isinstance(value_type, Tile)), key=lambda tile: tile.rows)

    def apply_to_rows(emit: _Emitter, *args: Any) -> Rows:
        operands = [emit.rows(arg, value_type, like) for arg, value_type in zip(args, value_types, strict=True)]
        return [body(emit, *row) for row in zip(*operands, strict=True)]

    return _define_intrinsic(Tile(like.rows, like.lanes), value_types, apply_to_rows)


def _overload_operator(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Typed:
        return _define_lanewise((a, b), lambda emit, x, y: getattr(emit.ir, instruction)(x, y, flags=["contract"]))

    overload(symbol, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Tile) or isinstance(b, Tile) else None
    )


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@intrinsic
def zeros(_: Any, rows: Any) -> Typed:
    tile = Tile(rows.literal_value)

    def body(emit: _Emitter, _: Any) -> Rows:
        emit.align_stack()
        return [tile.row(None)] * tile.rows

    return _define_intrinsic(tile, (rows,), body)


@intrinsic
def integer_zeros(_: Any, like: Tile) -> Typed:
    """The initial accumulator of `dot`."""
    tile = Tile(like.rows, like.lanes, _I32)
    return _define_intrinsic(tile, (like,), lambda emit, _: [tile.row(None)] * tile.rows)


@intrinsic
def load(_: Any, array: Any, index: Any, lanes: Any) -> Typed:
    """One row of float32 from `array[index]` on, widened if the array holds 16-bit floats or int8."""
    tile = Tile(1, lanes.literal_value)

    def body(emit: _Emitter, data: Any, indexes: Any, _: Any) -> Rows:
        return [emit.widen(emit.address(data, array, indexes, index), array.dtype, tile.lanes)]

    return _define_intrinsic(tile, (array, index, lanes), body)


@intrinsic
def load_rows(_: Any, array: Any, index: Any, like: Tile) -> Typed:
    """A tile of float32 from `array[index]` on, and from the rows below it."""

    def body(emit: _Emitter, data: Any, indexes: Any, _: Any) -> Rows:
        return [emit.read(emit.address(data, array, indexes, index, row), like.row) for row in range(like.rows)]

    return _define_intrinsic(like, (array, index, like), body)


@intrinsic
def broadcast_column(_: Any, array: Any, index: Any, like: Tile) -> Typed:
    """A tile whose rows repeat `array[index]` and the values below it."""
    element = _I32 if array.dtype == types.int32 else _F32

    def body(emit: _Emitter, data: Any, indexes: Any, _: Any) -> Rows:
        addresses = [emit.address(data, array, indexes, index, row) for row in range(like.rows)]
        return [emit.splat(emit.read(address, element), like.lanes) for address in addresses]

    return _define_intrinsic(Tile(like.rows, like.lanes, element), (array, index, like), body)


@intrinsic
def store(_: Any, array: Any, index: Any, tile: Tile) -> Typed:
    """Writes a tile at `array[index]` and below it, converting to the array's type."""

    def body(emit: _Emitter, data: Any, indexes: Any, value: Any) -> None:
        for row_offset, row in enumerate(emit.rows(value, tile, tile)):
            if array.dtype != types.float32:
                row = emit.ir.fptosi(row, ir.VectorType(ir.IntType(array.dtype.bitwidth), tile.lanes))
            emit.write(emit.address(data, array, indexes, index, row_offset), row)

    return _define_intrinsic(types.none, (array, index, tile), body)


@intrinsic
def dot(_: Any, sums: Tile, values: Any, index: Any, weights: Any, weights_index: Any) -> Typed:
    """Adds to each lane the dot product of its `DOT_DEPTH` unsigned or 2 signed weights with each row's values."""
    is_unsigned = weights.dtype == types.uint8
    depth, instruction = (DOT_DEPTH, "vpdpbusd") if is_unsigned else (2, "vpdpwssd")

    def with_vnni(emit: _Emitter, total: Any, activations: Any, packed: Any) -> Any:
        registers = []
        for start in range(0, LANES, _REGISTER_LANES):
            end = start + _REGISTER_LANES
            part = emit.shuffle(range(start, end), total)
            operands = [emit.shuffle(range(depth * start, depth * end), side) for side in (packed, activations)]
            registers.append(
                emit.call(f"llvm.x86.avx512.{instruction}.{32 * _REGISTER_LANES}", part.type, part, *operands)
            )
        while len(registers) > 1:
            registers = [*registers[2:], emit.shuffle(range(2 * registers[0].type.count), *registers[:2])]
        return registers[0]

    def without_vnni(emit: _Emitter, total: Any, activations: Any, packed: Any) -> Any:
        wide = ir.VectorType(_I32, 2 * LANES)
        products = emit.ir.mul(
            emit.ir.sext(activations, wide), (emit.ir.zext if is_unsigned else emit.ir.sext)(packed, wide)
        )
        return emit.ir.add(total, emit.ir.add(*(emit.shuffle(range(odd, 2 * LANES, 2), products) for odd in (0, 1))))

    def body(emit: _Emitter, tile: Any, data: Any, indexes: Any, panel: Any, panel_indexes: Any) -> Rows:
        address = emit.address(panel, weights, panel_indexes, weights_index)
        narrow, wide = (ir.VectorType(ir.IntType(bits), depth * LANES) for bits in (8, 16))
        packed = emit.read(address, narrow if weights.dtype.bitwidth == 8 else wide)
        if weights.dtype == types.int8:
            packed = emit.ir.sext(packed, wide)
        rows = []
        for row, total in enumerate(emit.rows(tile, sums, sums)):
            word = emit.splat(emit.read(emit.address(data, values, indexes, index, row), _I32), LANES)
            activations = emit.ir.bitcast(word, ir.VectorType(ir.IntType(32 // depth), depth * LANES))
            rows.append((with_vnni if _HAS_VNNI else without_vnni)(emit, total, activations, packed))
        return rows

    return _define_intrinsic(sums, (sums, values, index, weights, weights_index), body)


@intrinsic
def to_floats(_: Any, sums: Tile) -> Typed:
    return _define_lanewise((sums,), lambda emit, row: emit.ir.sitofp(row, ir.VectorType(_F32, sums.lanes)))


@intrinsic
def round_to_nearest(_: Any, tile: Tile) -> Typed:
    return _define_lanewise((tile,), lambda emit, row: emit.math("rint", row))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Typed:
    return _define_lanewise((a, b), lambda emit, x, y: emit.ir.select(emit.ir.fcmp_ordered(">", x, y), x, y))


@intrinsic
def power_of_two(_: Any, exponents: Tile) -> Typed:
    """For integers up to 127. It is 0 at -127."""

    def body(emit: _Emitter, row: Any) -> Any:
        exponent = emit.ir.fptosi(row, ir.VectorType(_I32, exponents.lanes))
        biased = emit.ir.add(exponent, emit.splat(_I32(127), exponents.lanes))
        return emit.ir.bitcast(emit.ir.shl(biased, emit.splat(_I32(23), exponents.lanes)), row.type)

    return _define_lanewise((exponents,), body)


@intrinsic
def hadamard(_: Any, tile: Tile) -> Typed:
    """Each row times the Hadamard matrix of ones and minus ones."""

    def body(emit: _Emitter, row: Any) -> Any:
        lanes = range(tile.lanes)
        for bit in (1 << stage for stage in range(tile.lanes.bit_length() - 1)):
            signs = tile.row([-1.0 if lane & bit else 1.0 for lane in lanes])
            row = emit.math("fma", row, signs, emit.shuffle([lane ^ bit for lane in lanes], row))
        return row

    return _define_lanewise((tile,), body)


def _define_reduction(tile: Tile, name: str, *start: Any) -> Typed:
    def body(emit: _Emitter, value: Any) -> Any:
        (row,) = emit.rows(value, tile, tile)
        return emit.reduce(name, row, *start)

    return _define_intrinsic(types.float32, (tile,), body)


@intrinsic
def lane_sum(_: Any, tile: Tile) -> Typed:
    return _define_reduction(tile, "fadd", _F32(0))


@intrinsic
def store_sums(_: Any, array: Any, index: Any, tile: Tile) -> Typed:
    """Writes each row's sum at `array[index]` and below it."""

    def body(emit: _Emitter, data: Any, indexes: Any, value: Any) -> None:
        for row_offset, row in enumerate(emit.rows(value, tile, tile)):
            emit.write(emit.address(data, array, indexes, index, row_offset), emit.reduce("fadd", row, _F32(0)))

    return _define_intrinsic(types.none, (array, index, tile), body)


@intrinsic
def lane_max(_: Any, tile: Tile) -> Typed:
    return _define_reduction(tile, "fmax")


@intrinsic
def prefetch(_: Any, array: Any, index: Any, size: Any) -> Typed:
    """Starts to fetch `size` bytes from `array[index]` on. An address past the array is harmless."""

    def body(emit: _Emitter, data: Any, indexes: Any, _: Any) -> None:
        start = emit.ir.bitcast(emit.address(data, array, indexes, index), cgutils.voidptr_t)
        for offset in range(0, size.literal_value, 64):
            emit.call("llvm.prefetch.p0", ir.VoidType(), emit.ir.gep(start, [_I32(offset)]), _I32(0), _I32(3), _I32(1))

    return _define_intrinsic(types.none, (array, index, size), body)


@intrinsic
def view_address(_: Any, address: Any, shape: Any, like: Any) -> Typed:
    """A view of memory that something else keeps alive, with the element type of the array `like`."""
    value_type = types.Array(like.dtype, len(shape), "C")

    def body(emit: _Emitter, pointer: Any, sizes: Any, _: Any) -> Any:
        lengths, element = cgutils.unpack_tuple(emit.ir, sizes), emit.context.get_data_type(like.dtype)
        strides = [pointer.type(emit.context.get_abi_sizeof(element))]
        for length in reversed(lengths[1:]):
            strides.insert(0, emit.ir.mul(strides[0], length))
        view = emit.context.make_array(value_type)(emit.context, emit.ir)
        data = emit.ir.inttoptr(pointer, view.data.type)
        emit.context.populate_array(view, data=data, shape=lengths, strides=strides, itemsize=strides[-1], meminfo=None)
        return view._getvalue()

    return _define_intrinsic(value_type, (address, types.UniTuple(types.intp, len(shape)), like), body)


@intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Typed:
    """Atomically increments, and returns the old value of, a one-element int64 array that threads share."""

    def body(emit: _Emitter, data: Any) -> Any:
        address = emit.context.make_array(counter)(emit.context, emit.ir, data).data
        return emit.ir.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return _define_intrinsic(types.int64, (counter,), body)
