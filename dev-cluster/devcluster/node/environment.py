"""The part of this process's environment that stands in for the image's."""

import fnmatch
import os
import re
import sys
from collections.abc import Mapping

PASSED_ON = [
    *["LANG", "LC_ALL", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "OPENBLAS_*", "HF_*", "PIP_*"],
    *["SSL_CERT_*", "*_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"],
]


def image_environment() -> dict[str, str]:
    passed = {name: os.environ[name] for pattern in PASSED_ON for name in fnmatch.filter(os.environ, pattern)}
    return {
        **passed,
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]),
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
        "FLYTE_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }


def expand_variables(word: str, env: Mapping[str, str]) -> str:
    """Replace `$(NAME)` and `$$` as the kubelet does in commands."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[1] is None else env.get(found[1], found[0]), word)
