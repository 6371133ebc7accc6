# WMT16 Romanian to English. The verifier is Transformer-base as Vaswani et al. trained it, and the drafter
# has the settings that SpecDec's authors released. That is days of accelerator time.
# The verifier's dropout and length of training are our choice for this smaller corpus.
format_version: 1
input: tfds:wmt16_translate/ro-en:train
field: ro
truncate: true
optimizer: adam
schedule: inverse-sqrt
batch_tokens: 32768
average: 10

verifier:
  target_field: en
  dtype: bfloat16
  vocab_size: 32768
  norm: after
  adam_beta2: 0.98
  learning_rate: 7e-4
  dropout: 0.3
  steps: 50000
  warmup: 0.08

distill:
  num_beams: 5

drafter:
  kind: independent
  dtype: bfloat16
  encoder_depth: 12
  depth: 2
  block_size: 25
  blocks: 1
  shortlist: 32768
  learning_rate: 1e-3
  dropout: 0.2
  accumulate: 2
  steps: 50000
  warmup: 0.08

eval:
  input: tfds:wmt16_translate/ro-en:test
  reference_field: en
  beta: [3, 5]
  tau: [1.0, 3.0]
