"""Translates OLMo-core's config.json. Every key is read, dropped by name as machinery, or refused."""
