extends: olmo2-7b.yaml
model:
  d_model: 5120
  n_layers: 40
  n_heads: 40
  d_ff: 13824
train:
  duration: 5e12T
  global_batch_size: 2048
