"""The launches that follow a forward pass: logits, a draw for each output, and its commit to the sequence table."""

from triton import cdiv

from rollout_kernels.cuda.gemm import Gemms
from rollout_kernels.cuda.kernels import sampler
from rollout_kernels.cuda.kernels.sequence_table import commit
from rollout_kernels.cuda.runtime import Pointer, Program
from rollout_kernels.cuda.tuning import LOGIT_ROWS
from rollout_kernels.interface.sequence_table import SAMPLING_BLOCK


def sampling_program(gemms: Gemms, outputs: int, results: Pointer) -> Program:
    """For up to that many rows of `work.normed`."""
    spec, work = gemms.tuning.spec, gemms.work
    logits, unit = work.scratch.cast("float32"), 1 if spec.vocab_size % 4 else 4
    for first in range(0, outputs, LOGIT_ROWS):
        count = min(outputs - first, LOGIT_ROWS)
        gemms.multiply(logits, work.normed.plus(first * spec.hidden_size), spec.head, count)
        rows = logits, work.inputs, work.output_slots, work.sequences, first, spec.vocab_size // unit
        limit = spec.vocab_limit, int(spec.vocab_limit_is_guess)
        summaries, sizes = (work.block_tops, work.block_masses), {"VOCAB_UNIT": unit, "BLOCKS": work.blocks}
        gemms.launch(sampler.remove_banned, (count,), work.banned, work.id_lists, *limit, *rows, VOCAB_UNIT=unit)
        grid = cdiv(spec.vocab_size, 4 * SAMPLING_BLOCK), count
        gemms.launch(sampler.summarise_blocks, grid, *summaries, *rows, **sizes, GROUP=4)
        threads = SAMPLING_BLOCK  # one for each column of a block
        arguments = work.drawn, *summaries, work.gathered, work.banned, *rows
        gemms.launch(sampler.draw, (count,), *arguments, **sizes, warps=threads // 32)
    tables = work.inputs, work.output_slots, work.sequences, work.id_lists
    gemms.launch(commit, (outputs,), results, work.drawn, *tables, BLOCK=128, warps=1)
    return gemms.program
