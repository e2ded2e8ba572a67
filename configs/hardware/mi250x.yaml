# A rank is one die of 64 GB, and a node has eight, so a shard group is eight nodes.
extends: a100-80gb.yaml
parallel: {shard_size: 64}
