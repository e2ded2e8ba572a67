"""OLMo's configs and checkpoints."""
