"""The edits that make Horovod's source compile today, use the right interface, and compile sooner."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from .errors import HorovodBuildError
from .target import Target

_TORCH_CMAKE = "horovod/torch/CMakeLists.txt"
_GLOO_CMAKE = "third_party/gloo/CMakeLists.txt"
_FLATBUFFERS_SPAN = "third_party/flatbuffers/include/flatbuffers/stl_emulation.h"
_ALL_OF_TORCH = "#include <torch/extension.h>\n#include <torch/torch.h>\n"

# Code that is off the data path, and slow to optimise.
_LIGHT_OPTIMISATION = """\
set_source_files_properties(
    ${PROJECT_SOURCE_DIR}/horovod/common/optim/bayesian_optimization.cc
    ${PROJECT_SOURCE_DIR}/horovod/common/optim/gaussian_process.cc
    ${PROJECT_SOURCE_DIR}/horovod/common/parameter_manager.cc
    ${PROJECT_SOURCE_DIR}/horovod/torch/mpi_ops_v2.cc
    PROPERTIES COMPILE_OPTIONS -O1)
"""


class Edit(NamedTuple):
    file: str
    old: str
    new: str


def edits_for(target: Target) -> list[Edit]:
    return [
        # Gloo and its users must agree on C++17's inline variables, or the link fails.
        Edit("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 17"),
        Edit(_GLOO_CMAKE, "-std=c++11", "-std=c++17"),
        Edit(_TORCH_CMAKE, "CMAKE_CXX_STANDARD 14", f"CMAKE_CXX_STANDARD {target.torch.cxx_standard}"),
        Edit("horovod/common/ops/cuda/CMakeLists.txt", "CMAKE_CUDA_STANDARD 11", "CMAKE_CUDA_STANDARD 14"),
        # Since gcc 13 the standard headers no longer bring these along.
        Edit("CMakeLists.txt", "-fPIC -Wall", "-fPIC -include cstdint -include stdexcept -include array"),
        # gcc 14 rejects an assignment to these members even where it is never instantiated.
        Edit(
            _FLATBUFFERS_SPAN,
            "  pointer const data_;\n  const size_type count_;",
            "  pointer data_;\n  size_type count_;",
        ),
        # CMake 4 refuses the policies of anything before 3.5.
        Edit(_GLOO_CMAKE, "VERSION 2.8.12", "VERSION 3.5"),
        # Python 3.12 has no distutils.
        Edit(
            _TORCH_CMAKE,
            "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
            "import sysconfig; print(sysconfig.get_path('include'))",
        ),
        Edit("setup.py", "setup_requires=require_list if is_build_action() else [],", ""),
        # Process sets, the global one too, ignore HOROVOD_GLOO_IFACE and use whatever the host name resolves to.
        Edit(
            "horovod/common/gloo/gloo_context.cc",
            "}\n\n  attr device_attr;\n  device_attr.iface = gloo_iface_;",
            "}\n\n  attr device_attr;\n  device_attr.iface = global_context.gloo_iface_;",
        ),
        # The driver always has this name. Some container runtimes leave out the link without a version.
        Edit("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'),
        # The rest only saves time: no debug data, no unused libraries, no headers of torch's C++ front end.
        Edit("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
        Edit("setup.py", "make_args.append('VERBOSE=1')", "pass"),
        Edit("CMakeLists.txt", "(third_party/gloo)\n    include", "(third_party/gloo EXCLUDE_FROM_ALL)\n    include"),
        Edit("CMakeLists.txt", "(horovod/common/ops/cuda)", "(horovod/common/ops/cuda EXCLUDE_FROM_ALL)"),
        Edit(_TORCH_CMAKE, "# Create library\n", _LIGHT_OPTIMISATION),
        Edit("horovod/torch/adapter_v2.h", _ALL_OF_TORCH, "#include <torch/types.h>\n"),
        Edit(
            "horovod/torch/mpi_ops_v2.cc",
            _ALL_OF_TORCH,
            "#include <torch/csrc/utils/pybind.h>\n#include <torch/types.h>\n",
        ),
    ]


def patch_source(tree: Path, target: Target) -> None:
    """Raises `HorovodBuildError` if an edit does not apply in exactly one place."""
    for edit in edits_for(target):
        path = tree / edit.file
        text = path.read_text(encoding="utf-8")
        if text.count(edit.old) != 1:
            raise HorovodBuildError(
                f"{path} does not hold {edit.old!r} once. Build from the unmodified source package."
            )
        path.write_text(text.replace(edit.old, edit.new), encoding="utf-8")
    (tree / "cmake/Modules/FindPytorch.cmake").write_text(_torch_description(target), encoding="utf-8")


def _torch_description(target: Target) -> str:
    """Horovod's own module imports torch seven times, and demands nvcc wherever a CUDA directory exists."""
    torch = target.torch
    libraries = ["c10", "torch", "torch_cpu", "torch_python", *(["c10_cuda", "torch_cuda"] if target.nvcc else [])]
    settings = {
        "PYTORCH_FOUND": "TRUE",
        "Pytorch_FOUND": "TRUE",
        "Pytorch_VERSION": torch.version,
        "Pytorch_CUDA": "TRUE" if target.nvcc else "FALSE",
        "Pytorch_ROCM": "FALSE",
        "Pytorch_CXX11": "TRUE" if torch.cxx11_abi else "FALSE",
        "Pytorch_COMPILE_FLAGS": f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.cxx11_abi)}",
        "Pytorch_INCLUDE_DIRS": f"{torch.directory}/include;{torch.directory}/include/torch/csrc/api/include",
        "Pytorch_LIBRARIES": ";".join(f"{torch.directory}/lib/lib{name}.so" for name in libraries),
        # torch has loaded its libraries by then; a path would tie the cached wheel to one environment.
        "CMAKE_SKIP_RPATH": "TRUE",
    }
    return "".join(f"set({name} [==[{value}]==])\n" for name, value in settings.items())
