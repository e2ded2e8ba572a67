save_folder: out
precision: fp32
distributed_strategy: ddp
global_train_batch_size: 8
device_train_microbatch_size: 2
model:
  d_model: 16
  n_heads: 4
  n_layers: 2
  rope: true
  include_bias: false
  attention_dropout: 0
  residual_dropout: 0
  embedding_dropout: 0
  max_sequence_length: 16
  vocab_size: 61
  embedding_size: 64
  eos_token_id: 60
  pad_token_id: 60
  layer_norm_with_affine: false
  clip_qkv: 0.7
  init_fn: mitchell
optimizer: {name: adamw, learning_rate: 1.0e-2, metrics_log_interval: 1}
scheduler: {t_warmup: 4}
max_duration: 10
data: {paths: [tokens.npy, tokens.npy], drop_last: true}
