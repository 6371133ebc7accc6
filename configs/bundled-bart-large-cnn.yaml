# The bundled drafter for summaries. Its block is long, because a summary copies long spans.
# Cutting the articles saves time in distilling, and summaries draw mostly on their start.
format_version: 1
model: facebook/bart-large-cnn
prefix: ""
max_source_tokens: 640
start_from: none
block_size: 15
blocks: 16
batch_size: 4
learning_rate: 3e-3
steps: 1200
evaluations: 6
