"""The matrix product, for every layout of weights: out[token] = weights @ x[token] + bias.

An item is a panel's worth of the matrix against one group of tokens. Every output is summed block
by block from the left, whatever the group, so the number of tokens cannot change a single bit.
"""

from rushlight.core.backends.native.kernels.matmul_direct import (
    MAX_DIRECT_TOKENS,
    multiply_directly,
)
from rushlight.core.backends.native.kernels.matmul_floats import multiply_floats
from rushlight.core.backends.native.kernels.matmul_quantized import QuantizedMatrix
from rushlight.core.backends.native.kernels.matmul_unpacked import multiply_unpacked
from rushlight.core.backends.native.kernels.tiles import Operands
from rushlight.core.backends.native.layout import Layout
from rushlight.core.jit.compiler import FloatsAt, IdsAt, Table, WordsAt
from rushlight.core.jit.vector import U8, U32, Pointer, Value, early_return, when

# The words of a group, which is consecutive tokens that take the same expert's matrix.
EXPERT = 0
FIRST_TOKEN = 1
STOP_TOKEN = 2
GROUP_WORDS = 3


def matmul(
    item: Value,
    groups: WordsAt,  # [group, GROUP_WORDS]
    addresses: WordsAt,  # [expert, panel]
    bias: FloatsAt,  # [expert, panel, row]
    grid_words: IdsAt,  # the type's codebook, if it has one
    panels: Value,  # of one expert
    panels_per_head: Value,  # there is only one head, but in `Ops.linear_by_head`
    blocks: Value,  # in a row. It is no constant, so that one kernel serves every shape
    x: Table,  # [token, head, run, word]
    out: Table,  # [token, panel, row]
    *,
    layout: Layout,
) -> None:
    """Multiply a panel's worth of rows by one group of tokens. Items count as [group, panel]."""
    group = groups + item // panels * GROUP_WORDS
    head = item % panels // panels_per_head
    panel = item % panels % panels_per_head
    head_panel = head * panels_per_head  # the head's first
    stored_panel = group[EXPERT] * panels + head_panel

    head_bytes = blocks * (4 * layout.inputs.row_words(layout.block))
    head_x = Table(x.start + head * head_bytes, x.stride)
    head_out = Table(out.start + head_panel * (4 * layout.panel), out.stride)
    head_bias = bias + stored_panel * layout.panel
    head_addresses = addresses + stored_panel
    operands = Operands(group[FIRST_TOKEN], group[STOP_TOKEN], head_x, head_bias, head_out)
    panel_operands = operands.from_row(panel * layout.panel)

    if not layout.quantized:
        multiply_floats(Pointer.at(head_addresses[panel], U8), blocks, layout, panel_operands)
        return

    matrix = QuantizedMatrix(head_addresses, panels_per_head, blocks, layout, grid_words.of(U32))
    token_count = operands.stop_token - operands.first_token
    for count in range(1, MAX_DIRECT_TOKENS + 1):
        with when(token_count.equals(count)):
            multiply_directly(matrix, panel, operands, count)
            early_return()
    multiply_unpacked(matrix, panel, panel_operands)
