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
  multi_query_attention: true
  attention_layer_norm: true
  norm_after: true
  init_fn: full_megatron
  init_std: 0.1
softmax_auxiliary_loss: true
optimizer: {name: adamw, learning_rate: 1.0e-2, weight_decay: 0.5, decay_norm_and_bias: true, metrics_log_interval: 1}
scheduler: {name: inverse_sqrt_with_warmup, units: tokens, t_warmup: 400, grad_clip_warmup_steps: 500, grad_clip_warmup_factor: 4}
max_grad_norm: 0.2
max_duration: 1200T
stop_at: 12
data: {paths: [tokens.npy], drop_last: true, seed: 3}
