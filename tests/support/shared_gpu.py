"""Lets many test processes use one GPU and one kernel cache."""

import fcntl
import hashlib
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_FOLDER = "ROLLOUT_TEST_LOCKS"


def prepare(config):
    """Before the processes start. Without bytecode each would spend many seconds on importing."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ.update({_FOLDER: folder.name, "OMP_NUM_THREADS": "1"})
    if sys.dont_write_bytecode:
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=folder.name)


@contextmanager
def lock(name, exclusive):
    with open(Path(os.environ[_FOLDER], name), "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def is_shared():
    return _FOLDER in os.environ


def compile_each_kernel_once():
    """A process waits for another that is compiling the same, and then finds it in Triton's cache."""
    if not is_shared():
        return
    from rollout_kernels.cuda.runtime import compiler

    def compile_in_turn(launch, *arguments, compile=compiler._compile):
        function, *rest = compiler.variant(launch)
        with lock(hashlib.sha1(repr([function.__name__, rest]).encode()).hexdigest(), exclusive=True):
            return compile(launch, *arguments)

    compiler._compile = compile_in_turn
