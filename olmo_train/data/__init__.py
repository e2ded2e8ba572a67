"""Token files, and the stream of samples that is drawn from them."""
