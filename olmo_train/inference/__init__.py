"""Generating text: a static KV cache, and sampling."""
