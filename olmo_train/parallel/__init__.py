"""Process groups, sharding and hardware."""
