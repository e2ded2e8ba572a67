# The fewest seconds to a held-out loss of 1.88 on two cores. First:
#   olmo-train prepare shakespeare.txt --tokenizer bytes --validation 0.1 --out data/shakespeare
model:
  d_model: 96
  n_layers: 2
  n_heads: 4
  d_ff: 256
  vocab_size: 257
  rope: {theta: 10000}
data:
  paths: [data/shakespeare/*.npy]
  seq_len: 64
train:
  duration: 200
  global_batch_size: 24
optim:
  name: muon
  lr: 1e-2
  schedule: {name: wsd, warmup: 5, decay: 120, final: 0.02}
eval:
  sets:
    validation: {paths: [data/shakespeare/validation/*.npy]}
