"""Whether a fork of this process could still use CUDA. Asking does not start it."""

from __future__ import annotations

import ctypes
import os
import sys

DRIVER = "libcuda.so.1"


def has_started() -> bool:
    """`torch.cuda.is_available()` and other libraries start the driver too, and torch does not count that."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return True
    if sys.platform != "linux":
        return False
    try:
        driver = ctypes.CDLL(DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    # Until `cuInit` has succeeded, the driver answers this with an error.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def torch_refuses_forks() -> bool:
    """torch tells that only in a fork, so this makes one. For a process without threads."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if (pid := os.fork()) == 0:
        refuses = True
        try:
            refuses = torch.cuda._is_in_bad_fork()
        finally:
            os._exit(int(refuses))
    return os.waitpid(pid, 0)[1] != 0
