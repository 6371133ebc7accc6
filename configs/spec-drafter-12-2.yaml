# The independent Spec-Drafter for t5-small, English to German, with 12 encoder and 2 decoder layers.
# These settings suit a run that ends within one pass over its data. The paper's, which are the
# defaults of `--kind independent`, need far more updates.
format_version: 1
kind: independent
model: google-t5/t5-small
prefix: "translate English to German: "
optimizer: muon
learning_rate: 3e-3
encoder_rate: 0.05
schedule: linear
dropout: 0
evaluations: 3
minutes: 60
