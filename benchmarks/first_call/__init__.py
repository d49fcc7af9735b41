"""The time to the first forward and backward pass of a process, with empty disk caches and with full ones."""
