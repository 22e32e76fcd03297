#!/usr/bin/env bash
# What `make demo` runs. It needs `regroup` on the PATH.
set -euo pipefail
cd "$(dirname "$0")"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

echo "== An ordinary DDP script on 4 ranks, with one killed on the way"
regroup run --nproc-per-node 4 --max-restarts 1 --inject kill:rank=1,after=6 \
    train_gpt.py --steps 300 --checkpoint-dir "$folder"

resilient() { regroup run --nproc-per-node 4 "$@" train_gpt_resilient.py --steps 70 --every 1; }
echo
echo "== The same model with restartable and State: first with no fault"
resilient | tee "$folder/unbroken"
echo
echo "== Then with three"
resilient --max-restarts 3 --inject kill:rank=0,after=0.5 --inject raise:rank=2,after=1.2 \
    --inject kill:rank=3,after=2 | tee "$folder/broken"

if [ "$(grep weights "$folder/unbroken" | tail -1)" != "$(grep weights "$folder/broken" | tail -1)" ]; then
    echo "== The two runs ended with different weights"
    exit 1
fi
echo "== Both runs ended with the same weights, bit for bit"
