# Use it after the model: `extends: [olmo2-7b.yaml, hardware/a100-80gb.yaml]`.
train:
  precision: bf16
  compile: true
  micro_batch_size: auto
  activation_checkpointing: auto
# Gathers stay within 32 cards however large the job is; a 13B model's state takes 7 GB of each.
parallel: {strategy: hsdp, shard_size: 32}
