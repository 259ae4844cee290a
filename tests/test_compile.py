import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = """
    add_and_norm attend attend_and_merge cache_latent clear_counts copy_pieces draw embed expert_product gate list_pairs
    multiply_by_head product quantise remove_banned rotate_and_cache route scatter sum_pairs summarise_blocks
    add_and_layer_norm attend_in_frames copy_rows gelu mark_tokens rotate_patches
"""


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_every_kernel_compiles_and_fits_shared_memory(capability):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == sorted(name for name in KERNELS.split() if name != "quantise" or capability >= 89)
