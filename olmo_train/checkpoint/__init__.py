"""Saving, restoring and pruning checkpoints."""
