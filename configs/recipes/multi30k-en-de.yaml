# The whole study at a size that a CPU can train, from nothing but parallel text. Run it beside a
# folder multi30k/ that holds Multi30k's (Elliott et al., 2016) English and German files.
format_version: 1
input: multi30k/train.en
max_new_tokens: 96
truncate: true
optimizer: muon
schedule: linear
learning_rate: 5e-3
evaluations: 5

verifier:
  target: multi30k/train.de
  vocab_size: 4096
  width: 128
  heads: 4
  mlp_dim: 384
  # A deep decoder is what makes drafting pay.
  encoder_depth: 2
  depth: 12
  dropout: 0.1
  batch_tokens: 1536
  steps: 2000

distill:
  num_beams: 1

drafter:
  kind: independent
  encoder_depth: 2
  depth: 1
  block_size: 8
  batch_tokens: 1024
  encoder_rate: 0.3
  dropout: 0
  average: 1
  steps: 4000

eval:
  input: multi30k/test2016.en
  reference: multi30k/test2016.de
  beta: [5]
  tau: [1.0]
  tune: true
