"""Host memory that goes back to the system when it is dropped, where malloc would keep it."""

import errno
import mmap
from contextlib import suppress

WIPE_ON_FORK = 18  # Linux's advice: a data loader's forked workers then keep no copy of the memory


def map_memory(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        if error.errno not in (errno.ENOMEM, errno.EAGAIN):  # the second is for a process that locks all its memory
            raise
        raise MemoryError(f"the system refused this process another {size:,} bytes") from error
    with suppress(AttributeError, OSError):  # not every system has huge pages, which fill several times faster
        memory.madvise(mmap.MADV_HUGEPAGE)
    with suppress(OSError):
        memory.madvise(WIPE_ON_FORK)
    return memory


def can_map(size: int) -> bool:
    """Free memory does not tell: `ulimit -v`, `ulimit -d` and strict overcommit also count what is never touched."""
    try:
        map_memory(size).close()
    except MemoryError:
        return False
    return True
