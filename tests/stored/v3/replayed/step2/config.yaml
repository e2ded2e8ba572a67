run_name: replayed
seed: 6198
save_folder: replayed
load_path: null
load_optimizer: true
load_progress: true
load_data_position: auto
load_resize_vocab: false
plugins: []
extra: {}
callbacks: []
model:
  d_model: 4
  n_layers: 1
  n_heads: 1
  vocab_size: 257
  n_kv_heads: null
  head_dim: null
  d_ff: 4
  embedding_size: null
  max_seq_len: 16
  block: standard
  attention: softmax
  mlp: swiglu
  tie_embeddings: true
  norm: rms
  norm_affine: true
  norm_eps: 1.0e-06
  norm_position: post
  qk_norm: true
  qk_norm_affine: null
  qk_norm_per_head: false
  qkv_bias: false
  clip_qkv: null
  logit_scale: 1.0
  sliding_window: null
  full_attention_every: 4
  dropout: 0.0
  embedding_dropout: null
  attention_dropout: 0.0
  rope:
    theta: 500000.0
    layout: half
    scaling: null
  init:
    name: normal
    std: 0.3
    cutoff: null
    embedding_std: null
    zero_outputs: false
  deltanet:
    n_heads: null
    key_dim: null
    value_dim: null
    conv_size: 4
    negative_eigenvalues: true
  moe: null
data:
  seq_len: 16
  paths:
  - tokens/*.npy
  sources: {}
  stages: []
  dtype: null
  tokenizer: null
  eos_token_id: null
  document_masking: false
  repetition_filter: null
  order: keyed
  seed: null
  cache: false
  prefetch: 4
  allow_change: false
  label_masks: []
  drop_overlong: false
train:
  duration: 4
  global_batch_size: 4
  micro_batch_size: auto
  batch_ramp: []
  stop_at: 3
  extra_steps: 0
  time_limit_minutes: null
  precision: fp32
  compile: auto
  activation_checkpointing: auto
  deterministic: true
  z_loss: 1.0e-05
  loss_divisor: targets
  skip_steps: []
  objective:
    name: next_token
  loss: cross_entropy
  float8: false
  compile_cache: null
  device: auto
  same_bits: true
optim:
  name: adamw
  lr: 0.005
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  muon_momentum: 0.95
  weight_decay: 0.1
  decay_embeddings: false
  decay_norms: false
  max_grad_norm: 1.0
  clip_warmup: 0
  clip_warmup_factor: 1.0
  schedule:
    name: cosine
    warmup: 1
    warmup_start: 0.0
    final: 0.1
    length: null
    decay: null
    rewarm: false
  groups: []
  mup_base_width: null
parallel:
  strategy: fsdp
  shard_size: null
  reshard: true
  timeout: auto
  tensor: 1
  context: 1
  pipeline: 1
  expert: 1
  interleave: 1
checkpoint:
  every: 2
  every_minutes: null
  keep: 3
  permanent_every: null
guard:
  spike_factor: null
  spike_window: 64
  max_bad_steps: 3
  max_rollbacks: 3
  audit_every: null
eval:
  every: 1000
  sets: {}
  tasks: {}
  downstream: []
  evaluators: {}
log:
  every: 1
  wandb: null
  tensorboard: false
  layer_norms: false
  profile_steps: []
