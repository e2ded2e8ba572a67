"""What is known of each built-in part before it is built. Only building one loads torch, so `check` is quick."""
