"""glibc hands each large tensor back to the system, which then has to map and zero the next one."""

import ctypes
import itertools
import os
import platform
from pathlib import Path, PurePosixPath

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# The heap fragments, and grows to about twice the need.
_ROOM = 3

_passes = itertools.count()


def ask_for_huge_pages() -> None:
    """On Linux, they are mapped several times as fast. PyTorch heeds this only before its first tensor."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """Call it before each pass. If the first leaves room, the process keeps its memory from then on."""
    if next(_passes) == 1 and platform.libc_ver()[0] == "glibc" and _ROOM * _peak_bytes() < memory_limit():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def _peak_bytes() -> int:
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def memory_limit(root: Path = Path("/")) -> int:
    """On Linux: the machine's memory, or the lower limit of a container or a job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for memberships in root.glob("proc/self/cgroup"):
        for line in memberships.read_text().splitlines():
            group = PurePosixPath(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for name in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                    file = root / "sys/fs/cgroup" / name
                    if file.exists() and (limit := file.read_text().strip()).isdecimal():
                        limits.append(int(limit))
    return min(limits)
