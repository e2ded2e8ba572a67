# OLMo-2 at 1B. The model's defaults are OLMo-2's: RMSNorm after each branch, and QK-norm.
model:
  d_model: 2048
  n_layers: 16
  n_heads: 16
  d_ff: 8192
  vocab_size: 100278
  embedding_size: 100352
  init: {cutoff: 3}
data:
  paths: [data/tokens/*.npy]
  seq_len: 4096
  repetition_filter: {}
train:
  duration: 4e12T
  global_batch_size: 512
optim:
  lr: 4e-4
  decay_norms: true
  schedule: {name: cosine, warmup: 8388608000T}
