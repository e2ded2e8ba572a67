# Four examples at once. First: olmo-train prepare docs/*.md --tokenizer bytes --out data/tiny
extends: tiny.yaml
run_name: ideas
plugins: [relu_squared.py, capped_attention.py, lion.py, gradient_share.py]
extra: {relu2_width: 256}
callbacks: [{name: gradient_share, match: "*.mlp.*"}]
model: {mlp: relu2, attention: capped}
optim: {name: lion, lr: 1e-3, betas: [0.9, 0.99]}
