#!/usr/bin/env bash
# All that an accelerator is needed for, with no download: scripts/accelerator.sh OUT [MULTI30K]
# OUT gets the results. MULTI30K is a folder of that corpus, for the recipe at Transformer-base size.
set -uo pipefail
out=$(realpath -m "$1")
data=${2:+$(realpath "$2")}
cd "$(dirname "$0")/.."
mkdir -p "$out"

base=(--shape transformer-base --block-size 7 25 --batch-size 1 32)
peers=$(python -c "import torch, transformers; print('--peers')" 2>/dev/null)
python -m specdec_jax bench "${base[@]}" $peers --json "$out/attached.json"
python -m specdec_jax bench "${base[@]}" --kind independent --json "$out/independent.json"
python -m specdec_jax bench "${base[@]}" --dtype bfloat16 --json "$out/bfloat16.json"
python -m specdec_jax bench "${base[@]}" --dtype bfloat16 --quantize int8 --json "$out/int8.json"

python scripts/compare_kernels.py | tee "$out/kernels.txt"
for commands in "" "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,CONDITIONAL,WHILE"; do
  XLA_FLAGS="--xla_gpu_enable_command_buffer=$commands" python -m specdec_jax bench "${base[@]}" \
    --json "$out/command-buffers-${commands:+all}.json"
done

if [ -n "$data" ]; then
  time python -m specdec_jax recipe --config configs/recipes/multi30k-en-de.yaml \
    --output "$out/recipe" --set "input=$data/train.en" "verifier.target=$data/train.de" \
    "eval.input=$data/test2016.en" "eval.reference=$data/test2016.de" \
    width=512 heads=8 mlp_dim=2048 verifier.encoder_depth=6 verifier.depth=6 verifier.dropout=0.3 \
    drafter.encoder_depth=12 drafter.block_size=25 verifier.dtype=bfloat16 drafter.dtype=bfloat16 \
    batch_tokens=8192 learning_rate=2e-3 steps=3000 | tee "$out/recipe.txt"
fi

python -m pytest -n 0 | tee "$out/tests.txt"
