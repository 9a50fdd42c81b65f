"""Exits with 1, and the reason, unless CUDA has a GPU. With `--torch`, torch must be able to use it too.

Without that it needs only the standard library, so that `make test-gpu` can ask before it installs anything.
"""

import ctypes
import sys


def obstacle():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver (libcuda.so.1 does not load)"
    count, version, text = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        driver.cuGetErrorString(status, ctypes.byref(text))
        return f"the driver says: {(text.value or b'an unknown error').decode()} ({status})"
    if count.value == 0:
        return "the driver sees no GPU"
    if "--torch" in sys.argv:
        import torch

        driver.cuDriverGetVersion(ctypes.byref(version))
        try:
            torch.ones(1, device="cuda").sum().item()
        except Exception as error:
            return (
                f"torch {torch.__version__} cannot use it, on a driver for CUDA {version.value // 1000}: {error}\n"
                "Choose another torch, as in `make test-gpu TORCH=torch==2.8.0`, which is built for CUDA 12"
            )
    return ""


if __name__ == "__main__" and (reason := obstacle()):
    sys.exit(f"No test was run. They need an NVIDIA GPU, and {reason}.")
