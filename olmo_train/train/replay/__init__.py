"""`olmo-train replay`: trains a range of a run's steps again, and compares the checksums. Begin at command.py."""
