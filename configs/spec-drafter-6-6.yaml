# The independent Spec-Drafter with the depths and the WMT14 EN-DE settings that its authors
# released: 300K updates of 128K tokens, 10K of them warm-up. That is days of accelerator time.
format_version: 1
kind: independent
model: google-t5/t5-small
prefix: "translate English to German: "
encoder_depth: 6
depth: 6
block_size: 25
blocks: 1
shortlist: 32128
batch_tokens: 16384
accumulate: 8
steps: 300000
warmup: 0.0333
