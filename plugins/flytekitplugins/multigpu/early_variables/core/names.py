"""Which variables are read on import."""

from __future__ import annotations

import re
from collections.abc import Mapping

LIBRARIES = ("torch", "numpy")

# Whole families, so that a later release's variables are covered. A needless match costs time, but no correctness.
_READ_ON_IMPORT = re.compile(
    r"(OMP|GOMP|KMP|MKL|MKLDNN|DNNL|ONEDNN|OPENBLAS|GOTO|BLIS|NVPL|NPY|NUMPY|GFORTRAN)_\w+"
    r"|(TORCH|PYTORCH|ATEN|C10|FX|KINETO|NVRTC|TORCHEXPORT|COMPILE_STROBELIGHT|HOROVOD_AUTOTUNE|CUBLASLT)_\w+"
    r"|TORCHDYNAMO_(EXTENDED|TRANSLATION|NO)_\w+|TORCHINDUCTOR_FORCE_DISABLE_CACHES|CUBLAS_LOG\w+|PYTHONHASHSEED"
)
_READ_LATER = re.compile(
    r"TORCH_(HOME|EXTENSIONS_DIR|CUDA_ARCH_LIST|USE_CUDA_DSA|FORCE_(NO_)?WEIGHTS_ONLY_LOAD|(NCCL|FR|CUDNN)_\w+)"
    r"|PYTORCH_(ENABLE_MPS_FALLBACK|MPS_\w+|NVML_BASED_CUDA_CHECK|KERNEL_CACHE_PATH|\w+_CACHE)"
    # scikit-learn and NumPy set these for themselves.
    r"|KMP_(DUPLICATE_LIB_OK|INIT_AT_FORK)|OPENBLAS_MAIN_FREE"
)


def is_early(name: str) -> bool:
    return bool(_READ_ON_IMPORT.fullmatch(name)) and not _READ_LATER.fullmatch(name)


def among(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in environ if is_early(name)}
