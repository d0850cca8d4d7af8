#!/usr/bin/env bash
# Tests in several processes. It takes the same variables as dist_train.sh.
set -eu
usage="usage: dist_test.sh CONFIG CHECKPOINT PROCESSES [flags of test.py]"
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="${3:?$usage}" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$(dirname "$0")/test.py" "$1" "$2" --launcher pytorch "${@:4}"
