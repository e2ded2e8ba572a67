# What `olmo-train demo` runs, on tokens that it prepares first.
run_name: demo
model:
  d_model: 128
  n_layers: 4
  n_heads: 4
  d_ff: 384
  vocab_size: 2048
  rope: {theta: 10000}
data:
  paths: ["${save_folder}/tokens/*.npy"]
  seq_len: 128
train:
  duration: 400
  global_batch_size: 12
  compile: true
optim:
  name: muon
  lr: 6e-3
  schedule: {name: wsd, warmup: 10, decay: 200, final: 0.05}
checkpoint:
  every: 200
eval:
  every: 100
  sets:
    validation: {paths: ["${save_folder}/tokens/validation/*.npy"], max_samples: 96}
