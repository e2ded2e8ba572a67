# Half the memory, so the state is spread twice as wide.
extends: a100-80gb.yaml
parallel: {shard_size: 64}
