#!/usr/bin/env bash
# The Dockerfiles' install steps: torch, this plugin and Horovod, in a new virtual environment.
# Usage: install.sh CHECKOUT ENVIRONMENT. The Dockerfiles' build arguments arrive as variables.
set -euo pipefail
checkout=$1 environment=$2

case $HOROVOD in
    1) extra='[horovod]' ;;
    0) extra='[torch]' ;;
    *) echo "HOROVOD must be 1 or 0, not '$HOROVOD'." >&2 && exit 2 ;;
esac
if [[ -n ${TORCH_INDEX:-} ]]; then
    # PyTorch's indexes also hold a few old copies of common packages, at which uv would otherwise stop.
    torch_source=(--extra-index-url "$TORCH_INDEX" --index-strategy unsafe-first-match)
else
    torch_source=(--torch-backend "$TORCH_BACKEND")
fi
read -ra packages <<<"${PACKAGES:-}"

uv venv --python python3 --no-python-downloads "$environment"
# pip stays, because flytekit installs an ImageSpec's runtime_packages with it.
uv pip install --python "$environment/bin/python" "${torch_source[@]}" \
    pip "torch==$TORCH" "$checkout$extra" "${packages[@]}"
if [[ $HOROVOD == 1 ]]; then
    [[ $TORCH_BACKEND == cpu ]] && nccl=() || nccl=(--require-nccl)
    "$environment/bin/flyte-multigpu" install-horovod "${nccl[@]}"
fi
