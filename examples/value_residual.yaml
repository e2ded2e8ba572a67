# A whole block and an objective. First: olmo-train prepare docs/*.md --tokenizer bytes --out data/tiny
extends: tiny.yaml
run_name: value_residual
plugins: [value_residual.py, focal.py]
model: {block: value_residual}
train: {objective: {name: focal, gamma: 1.5}}
