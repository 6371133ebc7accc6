# WMT14 German to English. The verifier is Transformer-base as Vaswani et al. trained it, and the drafter
# has the settings that SpecDec's authors released. That is days of accelerator time.
format_version: 1
input: tfds:wmt14_translate/de-en:train
field: de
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
  dropout: 0.1
  steps: 100000
  warmup: 0.04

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
  learning_rate: 5e-4
  dropout: 0.1
  accumulate: 4
  steps: 300000
  warmup: 0.0333

eval:
  input: tfds:wmt14_translate/de-en:test
  reference_field: en
  beta: [3, 5]
  tau: [1.0, 3.0]
