# Text, mixed with a synthetic source. First: olmo-train prepare docs/*.md --tokenizer bytes --out data/tiny
extends: tiny.yaml
run_name: sums
plugins: [sums.py]
data:
  paths: []
  sources:
    text: {paths: [data/tiny/*.npy], weight: 3}
    sums: {plugin: {name: sums, digits: 3}, weight: 1}
