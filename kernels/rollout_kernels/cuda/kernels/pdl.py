"""Programmatic dependent launch: a kernel starts while the one before it is still running.

Before `wait_for_inputs` a kernel may read only weights and the step's prepared inputs, and may write nothing. At
least one of its programs must wait, or the next kernel could overtake the one before. Without PDL these do nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def start_next(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def start_next_if(condition: tl.tensor, PDL: tl.constexpr) -> None:
    """No branch, which would keep a loop from being pipelined."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p griddepcontrol.launch_dependents; mov.b32 $0, 0; }",
            "=r,r",
            [condition.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch(addresses: tl.tensor, size: tl.tensor, PDL: tl.constexpr) -> None:
    """Start moving `size` bytes at each address into L2. Both are multiples of 16; give each thread one address."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [addresses, size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
