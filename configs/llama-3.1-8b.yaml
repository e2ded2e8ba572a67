# The architecture of Llama 3.1 8B, on the recipe of OLMo-2 7B.
extends: olmo2-7b.yaml
model:
  n_kv_heads: 8
  d_ff: 14336
  vocab_size: 128256
  embedding_size: null
  norm_eps: 1e-5
  norm_position: pre
  qk_norm: false
  rope:
    scaling: {name: llama3, factor: 8, original_seq_len: 8192}
data:
  seq_len: 8192
