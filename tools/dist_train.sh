#!/usr/bin/env bash
# Trains in several processes: one a GPU, or over gloo on a machine without any.
# For several nodes, run it on each with NNODES, NODE_RANK, MASTER_ADDR and PORT set.
set -eu
usage="usage: dist_train.sh CONFIG PROCESSES [flags of train.py]"
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="${2:?$usage}" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$(dirname "$0")/train.py" "$1" --launcher pytorch "${@:3}"
