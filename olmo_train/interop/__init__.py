"""Hugging Face and OLMo: configs and weights, in and out."""
