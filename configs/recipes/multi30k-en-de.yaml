# The whole study at a size that a CPU can train, from nothing but parallel text. Run it beside a
# folder multi30k/ that holds Multi30k's (Elliott et al., 2016) English and German files.
format_version: 1
input: multi30k/train.en
max_new_tokens: 96
optimizer: muon
schedule: linear
learning_rate: 4e-3

verifier:
  target: multi30k/train.de
  vocab_size: 5000
  width: 192
  heads: 4
  mlp_dim: 512
  encoder_depth: 3
  depth: 3
  dropout: 0.15
  batch_tokens: 2048
  steps: 5000

distill:
  num_beams: 1

drafter:
  kind: independent
  encoder_depth: 3
  depth: 2
  block_size: 8
  batch_tokens: 1024
  encoder_rate: 0.2
  dropout: 0.05
  steps: 6000

eval:
  input: multi30k/test2016.en
  reference: multi30k/test2016.de
  beta: [3]
  tau: [1.0]
