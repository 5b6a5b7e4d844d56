"""Generates the PTX that fetches and decodes a slab, unrolled for each rate. layout.py describes slabs and tables.

A lane keeps its words in registers: as many vectors of four as the maximum rate needs, then three single words.
Registers cannot be indexed at run time, so each rate has its own branch.
"""

from triton.experimental.gluon import constexpr_function

# (rate, values per step, index bits, aligned multiplier), then the table's (row bytes, log_copies, offset).
type CodeSpec = tuple[int, ...]
# From sm_90 on, the driver reserves a program's first KiB of shared memory. Before, an allocation starts at address 0.
# Data starts at SHARED_BASE on all architectures, since a constant base folds into each lookup's address.
SHARED_BASE = 1024


@constexpr_function
def count_word_registers(codes: "tuple[CodeSpec, ...]") -> int:
    """Return the registers that hold a lane's words of one slab, for `codes` in ascending order of rate."""
    return codes[-1][0] // 4 * 4 + 3


@constexpr_function
def format_constraints(output_count: int, input_constraints: str, tied_count: int = 0, output_kind: str = "r") -> str:
    """Return the constraint string for inline PTX.

    Args:
        output_count: The number of outputs.
        input_constraints: One letter for each input that is not tied.
        tied_count: This many leading outputs are also inputs, which are passed last.
        output_kind: The constraint letter of all outputs.
    """
    tied_inputs = [str(i) for i in range(tied_count)]
    return ",".join([f"={output_kind}"] * output_count + list(input_constraints) + tied_inputs)


@constexpr_function
def emit_fetch(word_count: int, first_input: int) -> str:
    """Return PTX that loads a lane's words of a slab into the first `word_count` operands.

    The three operands from `first_input` on are the rate, the address of the lane's first vector, and the address of
    the lane's word just past the slab.
    """
    rate, vector_address, end_address = (f"${first_input + i}" for i in range(3))
    load = "@p ld.global.nc.L1::no_allocate"
    lines = [f"{{ .reg .pred p; .reg .b32 singles; and.b32 singles, {rate}, 3;"]
    for i in range(0, word_count - 3, 4):
        lines.append(f"setp.ge.u32 p, {rate}, {i + 4};")
        lines.append(f"{load}.v4.b32 {{${i}, ${i + 1}, ${i + 2}, ${i + 3}}}, [{vector_address} + {128 * i}];")
    for i in range(3):
        output = f"${word_count - 3 + i}"
        lines.append(f"setp.gt.u32 p, singles, {i}; {load}.b32 {output}, [{end_address} + {-128 * (i + 1)}];")
    return "\n".join([*lines, "}"])


@constexpr_function
def emit_lookup(code: "CodeSpec", output: str) -> str:
    """Return PTX that hashes the window in register `a`, and loads its row from the lane's table copy into `output`.

    Rows under four bytes share a word, and the top bits of the row index select the position in that word. With those
    bits at bit 16, one dp2a or dp4a computes the address, on an underused pipeline. layout._pack_table orders the rows
    to match.
    """
    _, _, index_bits, multiplier, row_bytes, log_copies, table_offset = code
    table_bytes = row_bytes << index_bits + log_copies
    rows_share_words = log_copies and row_bytes < 4
    index_position = 16 - index_bits + 2 // row_bytes if rows_share_words else row_bytes // 2 + log_copies
    shift = 32 - index_bits - index_position
    mask = (2**index_bits - 1) << index_position
    if multiplier % 2**shift:
        lines = [f"mul.lo.u32 a, a, {multiplier}; shr.u32 a, a, {shift};"]
    else:  # the window is short enough to fold the shift into the multiplier
        lines = [f"mul.lo.u32 a, a, {multiplier >> shift};"]
    if not rows_share_words:
        lines.append(f"lop3.b32 a, a, {mask}, copy, 0xEA;")  # a & mask | copy
    elif table_bytes >= 2**16:
        strides = table_bytes >> 16 | row_bytes << 8
        lines.append(f"and.b32 a, a, {mask}; dp2a.lo.u32.u32 a, a, {strides}, copy;")
    else:
        strides = table_bytes >> 8 | 4 << 8 + log_copies | row_bytes << 16
        lines.append(f"and.b32 a, a, {mask}; dp4a.u32.u32 a, a, {strides}, copy;")
    return " ".join([*lines, f"ld.shared.u{8 * row_bytes} {output}, [a + {SHARED_BASE + table_offset}];"])


@constexpr_function
def emit_rate_branch(code: "CodeSpec", word_count: int, value_bits: int) -> str:
    """Return the branch of emit_decode for the rate of `code`. An 8-bit table with 16 `value_bits` is E4M3 to FP16."""
    rate, values_per_step, _, _, row_bytes, log_copies, _ = code
    registers = [*range(rate // 4 * 4), *range(word_count - 3, word_count - 3 + rate % 4)]
    first_input = word_count + 2 * value_bits
    rows_per_output = 32 // (values_per_step * value_bits)
    lines = [
        f"RATE{rate}:",
        *(f"mov.b32 word{i + 1}, ${register};" for i, register in enumerate(registers)),
        f"shfl.sync.idx.b32 word0, word{rate}, ${first_input + 2}, 31, -1;",
        emit_fetch(word_count, first_input + 3),
        f"and.b32 copy, ${first_input + 1}, {4 * 2**log_copies - 4};",
    ]
    for step in range(64 // values_per_step):
        word, last_bit = divmod((step + 1) * rate * values_per_step // 2 - 1, 32)
        output_index, row_index = divmod(step, rows_per_output)
        output = f"${word_count + output_index}"
        lines.append(f"shf.r.wrap.b32 a, word{word + 1}, word{word}, {31 - last_bit};")
        lines.append(emit_lookup(code, "row" if row_index else output))
        if row_index:
            lines.append(f"mad.lo.u32 {output}, row, {256 ** (row_index * row_bytes)}, {output};")
        if rows_per_output * row_bytes == 2 and row_index == rows_per_output - 1:
            lines.append(f"cvt.u16.u32 pair, {output}; cvt.rn.f16x2.e4m3x2 {output}, pair;")
    return "\n".join([*lines, "bra.uni DONE;"])


@constexpr_function
def emit_decode(codes: "tuple[CodeSpec, ...]", value_bits: int) -> str:
    """Return PTX that decodes a lane's 64 values of `value_bits` each, at any rate in `codes`.

    Inputs: the rate, 4 * lane index, the predecessor lane, emit_fetch's inputs for the next slab, and this slab's
    words. The predecessor's last word comes before this lane's first in their ring.
    Outputs: the next slab's words, then the values in row-major order, packed into words.

    The fetch is inside each branch, so that the branch saves only the words that its rate uses.
    """
    word_count = count_word_registers(codes)
    rates = [code[0] for code in codes]
    targets = [f"RATE{rate if rate in rates else rates[0]}" for rate in range(rates[-1] + 1)]
    declarations = f".reg .b16 pair; .reg .b32 a, copy, row, word<{word_count + 1}>;"
    header = f"{{ {declarations}\nRATES: .branchtargets {', '.join(targets)};"
    branches = [emit_rate_branch(code, word_count, value_bits) for code in codes]
    return "\n".join([header, f"brx.idx.uni ${word_count + 2 * value_bits}, RATES;", *branches, "DONE: }"])
