# Seconds on a laptop. First: olmo-train prepare TEXT --tokenizer bytes --out data/tiny
run_name: tiny
model:
  d_model: 64
  n_layers: 2
  n_heads: 4
  n_kv_heads: 2
  d_ff: 176
  vocab_size: 257
  rope: {theta: 10000}
data:
  paths: [data/tiny/*.npy]
  seq_len: 64
train:
  duration: 200
  global_batch_size: 12
optim:
  lr: 3e-3
  schedule: {name: cosine, warmup: 10}
checkpoint:
  every: 100
