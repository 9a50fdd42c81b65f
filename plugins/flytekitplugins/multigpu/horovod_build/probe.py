"""Prints what the build must know about torch, as JSON. Runs as a script, so that a broken import harms nobody."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
from pathlib import Path


def _working_horovod() -> str | None:
    try:
        from horovod.torch import mpi_lib_v2  # noqa: F401

        return importlib.metadata.version("horovod")
    except Exception:
        return None


def main() -> None:
    import torch
    from torch.utils import cpp_extension

    # torch's headers may accept less, but its own extension builder shows what it is tested with.
    standards = re.findall(r"-std=c\+\+(\d\d)", Path(cpp_extension.__file__).read_text(encoding="utf-8"))
    runtimes = re.findall(r"libstdc\+\+\.so[.\d]*", Path("/proc/self/maps").read_text(errors="replace"))
    facts = {
        "version": str(torch.__version__),
        "commit": torch.version.git_version,
        "directory": os.path.dirname(torch.__file__),
        "cxx_standard": max([17, *map(int, standards)]),
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
        "cxx_runtime": max(runtimes, default=""),
        "cuda_version": torch.version.cuda,
        "cuda_home": cpp_extension.CUDA_HOME,
    }
    print("\n" + json.dumps({"torch": facts, "horovod": _working_horovod()}))


if __name__ == "__main__":
    main()
