"""Trellis-quantize rings with a tail-biting Viterbi search on their own device, and pack the bits into words."""

import numba
import torch
from torch import Tensor

from tessera.kernels.code import CELL_RINGS, CELL_WORDS, RING_SIZE, RING_WEIGHTS, RING_WORDS, Code, Codebook
from tessera.kernels.cpu.threads import set_numba_thread_count
from tessera.kernels.reference import compute_word_indices
from tessera.kernels.viterbi import cpu
from tessera.kernels.viterbi.tables import SearchTables, build_search_tables


def _dispatch_search(rings: Tensor, row_weights: Tensor, rates: Tensor, tables: SearchTables) -> tuple[Tensor, Tensor]:
    rings = rings.contiguous()
    row_weights = row_weights.contiguous()
    rates = rates.contiguous()
    if rings.is_cuda:
        from tessera.kernels.viterbi import cuda  # Triton is installed on Linux only

        with torch.cuda.device(rings.device):
            return cuda.search_rings(rings, row_weights, rates, tables)

    set_numba_thread_count()
    fields, decoded = cpu.search_rings(
        rings.numpy(),
        row_weights.numpy(),
        rates.numpy(),
        tables.state_bits,
        tables.mesh_radius,
        tables.parameters,
        tables.candidates,
        tables.points,
        numba.get_num_threads(),
    )
    return torch.from_numpy(fields), torch.from_numpy(decoded)


def search_trellis(
    rings: Tensor, rates: Tensor, codebook: Codebook, row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Find the bits that minimize each ring's weighted squared error.

    Args:
        rings: float32 [ring_count, 256], the targets in ring order.
        rates: uint8 [ring_count], each of which has a code in `codebook`.
        row_weights: float32 [ring_count, 16], a factor on each row's squared errors. The default is 1.

    Returns:
        int16 [ring_count, 256] fields, which hold the new bits of each step, and the float32 [ring_count, 256] values
        that they decode to. A code of pairs has 128 steps, and leaves the second half of the fields zero.
    """
    if row_weights is None:
        row_weights = rings.new_ones(len(rings), RING_SIZE)
    distinct_state_bits = {code.state_bits for code in codebook.codes.values()}
    if len(distinct_state_bits) == 1:
        return _dispatch_search(rings, row_weights, rates, build_search_tables(codebook, distinct_state_bits.pop()))

    # One search has one state count, and that of the classic window depends on the rate.
    fields = torch.empty_like(rings, dtype=torch.int16)
    decoded = torch.empty_like(rings)
    for rate in rates.unique().tolist():
        mask = rates == rate
        tables = build_search_tables(codebook, codebook.codes[rate].state_bits)
        fields[mask], decoded[mask] = _dispatch_search(rings[mask], row_weights[mask], rates[mask], tables)
    return fields, decoded


def pack_rings(fields: Tensor, code: Code) -> Tensor:
    """Pack int16 `fields` [ring_count, 256], all searched with `code`, into int32 [ring_count, word_count]."""
    step_count = RING_WEIGHTS // code.values_per_step
    last_bits = torch.arange(1, step_count + 1, device=fields.device) * code.step_bits - 1
    shifted = (fields[:, :step_count].long() & 0xFFFF) << (31 - last_bits % 32)
    # Add each field to the word that holds its last bit.
    words = shifted.new_zeros(len(fields), code.rate * RING_WORDS).index_add_(1, last_bits // 32, shifted)
    # A field that straddles two words has left its first bits above bit 31 of the later one.
    return (words | (words.roll(-1, dims=1) >> 32)).int()


def pack_cells(fields: Tensor, rates: Tensor, codebook: Codebook) -> Tensor:
    """Pack int16 `fields` [cell_count, 16, 256], at one of `rates` for each cell, into `CodedMatrix.words`."""
    words = fields.new_empty(int(rates.sum()) * CELL_WORDS, dtype=torch.int32)
    for rate in rates.unique().tolist():
        packed = pack_rings(fields[rates.flatten() == rate].flatten(0, 1), codebook.codes[rate])
        words[compute_word_indices(rates, rate)] = packed.view(len(packed) // CELL_RINGS, -1)
    return words
