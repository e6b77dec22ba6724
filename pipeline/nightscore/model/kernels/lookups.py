"""Vectorized table lookups, as LLVM IR. No function checks bounds.

Permuting registers is faster than one load per lane if the table is small. The size limit and the
instructions depend on the CPU that compiles the kernels. Every method returns the same result.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from nightscore.model.kernels.simd import (
    INT8,
    INT32,
    INT64,
    LANES,
    Vector,
    emit_address,
    emit_call,
    emit_fence,
    emit_load,
    emit_shuffle,
    emit_splat,
)

_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_HAS_AVX2 = "+avx2" in _CPU_FEATURES
HAS_AVX512 = "+avx512f" in _CPU_FEATURES
_HAS_VBMI = "+avx512vbmi" in _CPU_FEATURES
_REGISTER_LANES = 16 if HAS_AVX512 else 8

TABLE_PADDING = 256  # entries that a lookup may read past the start of a table
# The largest table, in entries, for which `permute` is faster than `gather`.
MAX_PERMUTE_SIZE = TABLE_PADDING if HAS_AVX512 else 32 * _HAS_AVX2
# The largest table, in bytes, that needs a copy from `split_bytes`.
MAX_BYTE_TABLE_SIZE = 512

_GREATER_OR_EQUAL = INT8(0x1D)  # the predicate of `vcmpps`, false for NaN
_VECTOR_BYTES = 4 * LANES
_CHUNK_SIZE = 16  # bytes within which x86 shuffles and interleaves
# Transposes each 16 bytes as a 4 x 4 matrix. It is its own inverse.
_BYTE_TRANSPOSITION = [i // 16 * 16 + i % 4 * 4 + i % 16 // 4 for i in range(_VECTOR_BYTES)]


def split_bytes(table: np.ndarray, is_first_chunk: np.ndarray) -> np.ndarray:
    """Return the byte tables that `permute_packed` needs, with the shape and dtype of `table`.

    Each chunk of 16 entries becomes 16 first bytes, 16 second bytes, and so on. Unless
    `is_first_chunk` (chunks,) marks it as the start of a table, it is XORed with the previous one.
    """
    chunks = table.view(np.uint8).reshape(-1, _CHUNK_SIZE, table.itemsize).transpose(0, 2, 1)
    previous = np.where(is_first_chunk[:, None, None], 0, np.roll(chunks, 1, axis=0))
    return (chunks ^ previous).ravel().view(table.dtype)


def _emit_gather(builder: Any, first_entry: Any, first_index: Any, order: Sequence[int]) -> Any:
    entries = []
    for offset in order:
        index = builder.load(builder.gep(first_index, [INT32(offset)]))
        entries.append(builder.load(builder.gep(first_entry, [builder.zext(index, INT64)])))
    result = ir.VectorType(entries[0].type, LANES)(None)
    for lane, entry in enumerate(entries):
        result = builder.insert_element(result, entry, INT32(lane))
    return result


@intrinsic
def gather(_: Any, table: Any, start: Any, indices: Any, offset: Any) -> Any:
    """Return `table[start + indices[offset : offset + LANES]]`, with one load per lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first_entry = emit_address(context, builder, signature, args)
        first_index = emit_address(context, builder, signature, args, 2)
        return _emit_gather(builder, first_entry, first_index, range(LANES))

    return Vector(table.dtype)(table, start, indices, offset), emit


@intrinsic
def gather_packed(_: Any, table: Any, start: Any, indices: Any, offset: Any) -> Any:
    """Like `gather`, for the one-byte indices of `permute_packed`.

    `offset` is that of their vector in `indices`, plus 0 to 3 to select a quarter of its rows.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first_entry = emit_address(context, builder, signature, args)
        first_index = emit_address(context, builder, signature, args, 2)
        first_byte = builder.bitcast(first_index, INT8.as_pointer())
        return _emit_gather(builder, first_entry, first_byte, _BYTE_TRANSPOSITION[::4])

    return Vector(table.dtype)(table, start, indices, offset), emit


@intrinsic(prefer_literal=True)
def count_reached(_: Any, table: Any, start: Any, value: Any, size: Any) -> Any:
    """Return how many of `table[start : start + size]` are <= `value`. `size` is a constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    count = size.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, signature, args)
        if _HAS_AVX2 and not HAS_AVX512:
            return _emit_avx2_count(builder, address, count, args[2], value.bitwidth)
        entries = emit_load(builder, address, args[2].type, count)
        is_reached = builder.fcmp_ordered(">=", emit_splat(builder, args[2], count), entries)
        return builder.ctpop(builder.zext(builder.bitcast(is_reached, ir.IntType(count)), INT32))

    return types.uint32(table, start, value, size), emit


@intrinsic(prefer_literal=True)
def permute(_: Any, table: Any, start: Any, indices: Any, size: Any) -> Any:
    """Return `table[start + indices]` by permuting registers. `size` is a constant power of two."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, signature, args)
        words = _emit_word_lookup(builder, address, size.literal_value, args[2], table.dtype)
        return builder.bitcast(words, context.get_value_type(signature.return_type))

    return Vector(table.dtype)(table, start, indices, size), emit


@intrinsic
def select_of_four(_: Any, table: Any, start: Any, indices: Any) -> Any:
    """Return `table[start + (indices & 3)]` for a float32 `table`, faster than `permute`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries = emit_load(
            builder, emit_address(context, builder, signature, args), ir.FloatType(), 4
        )
        width = _REGISTER_LANES
        repeated = _emit_reorder(builder, entries, [lane % 4 for lane in range(width)])
        results = []
        for first_lane in range(0, LANES, width):
            part = _emit_reorder(builder, args[2], range(first_lane, first_lane + width))
            if _HAS_AVX2:
                name = f"llvm.x86.{'avx512' if HAS_AVX512 else 'avx'}.vpermilvar.ps.{32 * width}"
                results.append(emit_call(builder, name, repeated.type, [repeated, part]))
                continue
            low_bits = builder.and_(part, part.type([3] * width))
            result = repeated
            for index in range(4):
                matches = builder.icmp_unsigned("==", low_bits, part.type([index] * width))
                entry = _emit_reorder(builder, entries, [index] * width)
                result = builder.select(matches, entry, result)
            results.append(result)
        return emit_shuffle(builder, results[0], results[-1], range(LANES))

    return Vector(table.dtype)(table, start, indices), emit


@intrinsic
def transpose_bytes(_: Any, vector: Any) -> Any:
    """Convert a vector of 64 row bytes to or from the order that `permute_packed` takes.

    In the other order, byte b of lane k belongs to row `b * LANES + k`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_byte_transposition(builder, args[0])

    return vector(vector), emit


def _get_max_packed_size(dtype: Any) -> int:
    if HAS_AVX512 and dtype.bitwidth == 32:
        return MAX_PERMUTE_SIZE
    return MAX_BYTE_TABLE_SIZE * 8 // dtype.bitwidth if _HAS_AVX2 else 0


@intrinsic
def get_max_packed_size(_: Any, table: Any) -> Any:
    """Return the largest `size` that `permute_packed` supports for the dtype of `table`."""
    return types.intp(table), lambda *_: INT64(_get_max_packed_size(table.dtype))


@intrinsic(prefer_literal=True)
def permute_packed(_: Any, table: Any, start: Any, byte_table: Any, indices: Any, size: Any) -> Any:
    """Look up the 64 one-byte `indices` in `table[start : start + size]`. Return four vectors.

    `byte_table` is `split_bytes(table)`, and `size` is a constant power of two. For the order of
    `indices`, see `transpose_bytes`.
    """
    if not isinstance(size, types.IntegerLiteral):
        return None
    count = size.literal_value
    vector = Vector(table.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if count > _get_max_packed_size(table.dtype):  # unreachable, so spare the compile time
            return context.get_constant_null(signature.return_type)
        address = emit_address(context, builder, signature, args)
        if not HAS_AVX512 or table.dtype.bitwidth == 64:
            address = emit_address(context, builder, signature, [args[2], args[1]])
            results = _emit_avx2_lookup(builder, address, count, args[3], table.dtype.bitwidth // 8)
        elif _HAS_VBMI and count > LANES:
            results = _emit_vbmi_lookup(builder, address, max(count, _VECTOR_BYTES), args[3])
        else:
            packed = _emit_byte_transposition(builder, args[3])
            shifted = (builder.lshr(packed, packed.type([8 * byte] * LANES)) for byte in range(4))
            results = [_emit_word_lookup(builder, address, count, i, table.dtype) for i in shifted]
        entries = [builder.bitcast(result, context.get_value_type(vector)) for result in results]
        return context.make_tuple(builder, signature.return_type, entries)

    return types.UniTuple(vector, 4)(table, start, byte_table, indices, size), emit


def _emit_avx2_count(builder: Any, address: Any, size: int, value: Any, bit_width: int) -> Any:
    """LLVM's own code restores the order of the lanes, which a count does not need."""
    width = 256 // bit_width
    values = emit_splat(builder, value, width)
    compare = "llvm.x86.avx.cmp.ps.256" if bit_width == 32 else "llvm.x86.avx.cmp.pd.256"
    masks = []
    for offset in range(0, size, width):
        entries = emit_load(builder, builder.gep(address, [INT32(offset)]), value.type, width)
        masks.append(emit_call(builder, compare, values.type, [values, entries, _GREATER_OR_EQUAL]))
    while len(masks) > 1:
        words = [builder.bitcast(mask, ir.VectorType(INT32, 8)) for mask in masks]
        masks = [
            emit_call(builder, "llvm.x86.avx2.packssdw", ir.VectorType(ir.IntType(16), 16), [*pair])
            for pair in batched(words, 2, strict=True)
        ]
    if size == 8:
        mask = builder.bitcast(masks[0], ir.VectorType(ir.FloatType(), 8))
        return builder.ctpop(emit_call(builder, "llvm.x86.avx.movmsk.ps.256", INT32, [mask]))
    mask = builder.bitcast(masks[0], ir.VectorType(INT8, 32))
    byte_count = builder.ctpop(emit_call(builder, "llvm.x86.avx2.pmovmskb", INT32, [mask]))
    return builder.udiv(byte_count, INT32(32 // size))


def _emit_byte_transposition(builder: Any, vector: Any) -> Any:
    as_bytes = builder.bitcast(vector, ir.VectorType(INT8, _VECTOR_BYTES))
    return builder.bitcast(_emit_reorder(builder, as_bytes, _BYTE_TRANSPOSITION), vector.type)


def _emit_word_lookup(builder: Any, address: Any, size: int, indices: Any, dtype: Any) -> Any:
    """Look up each 32-bit word of the entries separately, and interleave the results."""
    width = _REGISTER_LANES
    word_count = dtype.bitwidth // 32
    chunks = [
        _emit_table_load(builder, address, offset, INT32, width * word_count)
        for offset in range(0, size, width)
    ]
    parts = [_emit_reorder(builder, indices, range(i, i + width)) for i in range(0, LANES, width)]
    results = []
    for word in range(word_count):
        order = range(word, width * word_count, word_count)
        registers = [_emit_reorder(builder, chunk, order) for chunk in chunks]
        selected = [_emit_selection(builder, registers, part) for part in parts]
        if word_count > 1:
            selected = [emit_fence(builder, part) for part in selected]
        results.append(emit_shuffle(builder, selected[0], selected[-1], range(LANES)))
    return _emit_entries(builder, results)


def _emit_entries(builder: Any, words: Sequence[Any]) -> Any:
    """Interleave one vector of `words`, or two of low and high words, into whole entries."""
    order = [lane + word * LANES for lane in range(LANES) for word in range(len(words))]
    return emit_shuffle(builder, words[0], words[-1], order)


def _emit_avx2_lookup(
    builder: Any, address: Any, size: int, indices: Any, entry_bytes: int
) -> list[Any]:
    """Look up one byte of 16 entries for 32 rows per `vpshufb`.

    `vpshufb` returns zero for a negative index. With 16 subtracted from the indices for each chunk,
    a row therefore gets the XOR of the chunks up to its own, which `split_bytes` makes its entry.
    """
    indices = builder.bitcast(indices, ir.VectorType(INT8, _VECTOR_BYTES))
    address = builder.bitcast(address, INT8.as_pointer())
    halves = [_emit_reorder(builder, indices, range(start, start + 32)) for start in (0, 32)]
    register = halves[0].type
    chunk_size = register([_CHUNK_SIZE] * 32)
    sums = [[register(None)] * 2 for _ in range(entry_bytes)]
    # The fences preserve this order of operations, which needs the fewest registers.
    for first_entry in range(0, size, _CHUNK_SIZE):
        for byte in range(entry_bytes):
            offset = first_entry * entry_bytes + byte * _CHUNK_SIZE
            chunk = emit_load(builder, builder.gep(address, [INT32(offset)]), INT8, _CHUNK_SIZE)
            chunk = emit_shuffle(builder, chunk, chunk, [*range(_CHUNK_SIZE)] * 2)
            for index, half in enumerate(halves):
                entries = emit_call(builder, "llvm.x86.avx2.pshuf.b", register, [chunk, half])
                sums[byte][index] = emit_fence(builder, builder.xor(sums[byte][index], entries))
        halves = [emit_fence(builder, builder.sub(half, chunk_size)) for half in halves]
    results = [
        emit_shuffle(builder, sums[i][0], sums[i][1], range(_VECTOR_BYTES))
        for i in range(entry_bytes)
    ]
    low_words = _emit_words(builder, results[:4])
    if entry_bytes == 4:
        return low_words
    high_words = _emit_words(builder, results[4:])
    return [_emit_entries(builder, pair) for pair in zip(low_words, high_words, strict=True)]


def _emit_vbmi_lookup(builder: Any, address: Any, size: int, indices: Any) -> list[Any]:
    """Look up one byte of 64 entries for 64 rows per `vpermb`."""
    chunks = [_emit_byte_split(builder, address, i) for i in range(0, size, _VECTOR_BYTES)]
    indices = emit_fence(builder, builder.bitcast(indices, chunks[0][0].type))
    results = [
        emit_fence(builder, _emit_selection(builder, registers, indices))
        for registers in zip(*chunks, strict=True)
    ]
    return _emit_words(builder, results)


def _emit_byte_split(builder: Any, address: Any, offset: int) -> list[Any]:
    """Load 64 entries into four registers, one for each of their bytes."""
    registers = [
        _emit_table_load(builder, address, offset + index * LANES, INT8, _VECTOR_BYTES)
        for index in range(4)
    ]
    for _ in range(2):
        registers = [
            emit_fence(
                builder, emit_shuffle(builder, low, high, range(parity, 2 * _VECTOR_BYTES, 2))
            )
            for parity in (0, 1)
            for low, high in (registers[:2], registers[2:])
        ]
    return registers


def _emit_words(builder: Any, byte_vectors: list[Any]) -> list[Any]:
    """Interleave four vectors, of one byte of 64 entries each, into four vectors of words."""
    low_order = [i // 16 * 16 + i % 16 // 2 + i % 2 * _VECTOR_BYTES for i in range(_VECTOR_BYTES)]
    vectors = byte_vectors
    for _ in range(2):
        vectors = [
            emit_shuffle(builder, first, second, (index + half for index in low_order))
            for first, second in (vectors[::2], vectors[1::2])
            for half in (0, 8)
        ]
    return [builder.bitcast(vector, ir.VectorType(INT32, LANES)) for vector in vectors]


def _emit_table_load(builder: Any, address: Any, offset: int, lane_type: Any, count: int) -> Any:
    """No kernel writes to a table. An invariant load lets LLVM hoist it out of a loop."""
    loaded = emit_load(builder, builder.gep(address, [INT32(offset)]), lane_type, count)
    loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
    return loaded


def _emit_reorder(builder: Any, vector: Any, order: Sequence[int]) -> Any:
    return emit_shuffle(builder, vector, vector, order)


def _emit_selection(builder: Any, registers: Sequence[Any], indices: Any) -> Any:
    """Index the concatenation of `registers`. The higher bits of `indices` are ignored."""
    vector = indices.type
    width = vector.count
    half = len(registers) // 2
    if half:
        bit = builder.and_(indices, vector([half * width] * width))
        lower = _emit_selection(builder, registers[:half], indices)
        upper = _emit_selection(builder, registers[half:], indices)
        return builder.select(builder.icmp_unsigned("!=", bit, vector(None)), upper, lower)
    # LLVM recognizes this lane-by-lane form as one permutation.
    lane_indices = builder.and_(indices, vector([width - 1] * width))
    result = vector(None)
    for lane in map(INT32, range(width)):
        entry = builder.extract_element(registers[0], builder.extract_element(lane_indices, lane))
        result = builder.insert_element(result, entry, lane)
    return result
