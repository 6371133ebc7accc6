# CNN/DailyMail. The verifier is BART-base, fine-tuned as BART's authors did. The drafter has the
# settings that SpecDec's authors released for WMT16, the nearest in size.
format_version: 1
input: tfds:cnn_dailymail:train
field: article
truncate: true
max_new_tokens: 142
optimizer: adam
batch_tokens: 32768
accumulate: 2

verifier:
  model: facebook/bart-base
  target_field: highlights
  dtype: bfloat16
  learning_rate: 3e-5
  steps: 20000
  warmup: 0.025

distill:
  num_beams: 5

drafter:
  kind: independent
  dtype: bfloat16
  encoder_depth: 12
  depth: 2
  block_size: 25
  blocks: 1
  shortlist: 50265
  learning_rate: 1e-3
  dropout: 0.2
  steps: 50000
  warmup: 0.08

eval:
  input: tfds:cnn_dailymail:test
  reference_field: highlights
  metric: rouge
  beta: [3, 5]
  tau: [1.0, 3.0]
