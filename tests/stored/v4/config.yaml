format_version: 1
model: tiny-t5
prefix: "w3 "
width: 8
heads: 1
mlp_dim: 8
depth: 1
block_size: 3
max_new_tokens: 8
learning_rate: 2e-2
steps: 150
