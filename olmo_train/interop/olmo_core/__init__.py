"""OLMo-core's configs and checkpoints."""
