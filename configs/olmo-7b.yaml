# OLMo-1 at 7B, with the clipped attention inputs of its later releases.
extends: olmo-1b.yaml
model:
  d_model: 4096
  n_layers: 32
  n_heads: 32
  d_ff: 11008
  tie_embeddings: false
  clip_qkv: 8.0
optim:
  lr: 3e-4
  schedule: {warmup: 2500}
