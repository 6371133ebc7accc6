# A drafter for t5-small, English to German:
#   specdec train --config configs/t5-small-en-de.yaml --input my.en --output my-drafter
format_version: 1
model: google-t5/t5-small
prefix: "translate English to German: "
minutes: 20
