"""Translates OLMo-core's config.json. Every key is read, dropped as machinery, or refused."""
