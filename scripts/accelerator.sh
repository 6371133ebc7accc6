#!/usr/bin/env bash
# All that an accelerator is needed for, with no download: scripts/accelerator.sh OUT [PART...]
# OUT gets the results. The parts are below, most useful first, and each can run alone.
# `tune` times MODEL, a checkpoint that can translate, or else t5-small's shape with random weights.
# `recipe` needs MULTI30K, a folder of that corpus.
set -uo pipefail
out=$(realpath -m "$1")
shift
cd "$(dirname "$0")/.."
mkdir -p "$out"

tune() {
  local model=${MODEL:-$(mktemp -d)}
  [ -n "${MODEL:-}" ] || python scripts/random_t5.py "$model"
  for dtype in float32 bfloat16; do
    for batch in 1 64; do
      python -m specdec_jax tune --model "$model" --prefix "translate English to German: " \
        --input examples/news.en --max-new-tokens 48 --dtype "$dtype" --batch-size "$batch" \
        --json "$out/tune-$dtype-$batch.json" --overwrite
    done
  done
}

step() {
  python -m specdec_jax bench --shape t5-small --repeats 3 --json "$out/$1.json" --overwrite "${@:2}"
}

costs() {
  step bfloat16 --dtype bfloat16 --block-size 3 7 --batch-size 1 64
  step trees --dtype bfloat16 --tree-size 15 31 63 --batch-size 1 8
  step float32 --block-size 7 --batch-size 1
  step int8 --dtype bfloat16 --quantize int8 --block-size 7 --batch-size 1
}

exactness() {
  python -m pytest -n 0 -q tests/functional tests/runtime tests/test_api.py
}

kernels() {
  python scripts/compare_kernels.py
}

command_buffers() {
  for commands in "" "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,CONDITIONAL,WHILE"; do
    XLA_FLAGS="--xla_gpu_enable_command_buffer=$commands" \
      step "command-buffers-${commands:+all}" --dtype bfloat16 --block-size 7 --batch-size 1
  done
}

paper() {
  step spec-drafter --shape transformer-base --kind independent --block-size 25 --batch-size 1 32
}

recipe() {
  python -m specdec_jax recipe --config configs/recipes/multi30k-en-de.yaml \
    --output "$out/recipe" --set "input=$MULTI30K/train.en" "verifier.target=$MULTI30K/train.de" \
    "eval.input=$MULTI30K/test2016.en" "eval.reference=$MULTI30K/test2016.de" \
    width=512 heads=8 mlp_dim=2048 verifier.encoder_depth=6 verifier.depth=6 verifier.dropout=0.3 \
    drafter.encoder_depth=12 drafter.depth=2 drafter.block_size=25 verifier.dtype=bfloat16 drafter.dtype=bfloat16 \
    batch_tokens=8192 learning_rate=2e-3 steps=3000
}

[ $# -gt 0 ] || set -- tune costs exactness kernels command_buffers paper ${MULTI30K:+recipe}
for part in "$@"; do
  "$part" 2>&1 | tee "$out/$part.txt"
done
