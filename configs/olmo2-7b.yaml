extends: olmo2-1b.yaml
model:
  d_model: 4096
  n_layers: 32
  n_heads: 32
  d_ff: 11008
train:
  global_batch_size: 1024
optim:
  lr: 3e-4
