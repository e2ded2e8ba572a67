# OLMo-1 at 1B: pre-norm, LayerNorm without parameters, tied embeddings.
model:
  d_model: 2048
  n_layers: 16
  n_heads: 16
  d_ff: 8192
  vocab_size: 50280
  embedding_size: 50304
  tie_embeddings: true
  norm: layer
  norm_affine: false
  norm_eps: 1e-5
  norm_position: pre
  qk_norm: false
  rope: {theta: 10000}
  init: {name: mitchell}
data:
  paths: [data/tokens/*.npy]
  seq_len: 2048
train:
  duration: 3e12T
  global_batch_size: 2048
optim:
  lr: 4e-4
  schedule: {name: cosine, warmup: 2000}
