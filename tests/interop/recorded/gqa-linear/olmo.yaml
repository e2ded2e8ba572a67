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
  n_kv_heads: 2
  weight_tying: false
  layer_norm_type: rms
  mlp_hidden_size: 40
  init_std: 0.1
  scale_logits: true
optimizer: {name: adamw, learning_rate: 1.0e-2, weight_decay: 0.5, decay_embeddings: true, metrics_log_interval: 1}
scheduler: {name: linear_with_warmup, t_warmup: 3, alpha_f: 0, grad_clip_warmup_steps: 8, grad_clip_warmup_factor: 10}
max_grad_norm: 0.05
max_duration: 2ep
data:
  paths: [tokens.npy]
  drop_last: true
  instance_filter: {repetition_max_count: 8}
