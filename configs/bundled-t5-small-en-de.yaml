# A wider drafter for t5-small, English to German, for hours of training on 200,000 lines or more.
format_version: 1
model: google-t5/t5-small
prefix: "translate English to German: "
width: 256
accumulate: 2
learning_rate: 3e-3
steps: 8000
evaluations: 20
