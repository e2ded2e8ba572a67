# The fewest seconds to a held-out loss of 1.88 on two cores. First:
#   olmo-train prepare shakespeare.txt --tokenizer bytes --validation 0.1 --out data/shakespeare
model:
  d_model: 64
  n_layers: 2
  n_heads: 4
  d_ff: 192
  norm_position: pre
  vocab_size: 257
  rope: {theta: 10000}
data:
  paths: [data/shakespeare/*.npy]
  seq_len: 64
train:
  duration: 240
  global_batch_size: 24
optim:
  name: muon
  lr: 1.5e-2
  muon_momentum: 0.85
  schedule: {name: wsd, warmup: 5, decay: 170, final: 0.02}
eval:
  sets:
    validation: {paths: [data/shakespeare/validation/*.npy]}
