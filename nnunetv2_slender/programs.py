"""Finding installed commands, and the cores that they may use."""

import os
import shutil
import sysconfig


def program(name: str) -> str:
    """The command's path. The environment that we run in need not be activated."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    return shutil.which(name, path=search) or name


def usable_cores() -> int:
    """Under a scheduler or taskset, these are fewer than the machine has."""
    cores = os.process_cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def get_max_thread_count() -> int:
    """Return the number of usable cores, or `OMP_NUM_THREADS` if that is lower."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a count per nesting level
    if requested.isdecimal() and int(requested) > 0:
        return min(usable_cores(), int(requested))
    return usable_cores()
