# The memory of the larger A100, and so its layout.
extends: a100-80gb.yaml
