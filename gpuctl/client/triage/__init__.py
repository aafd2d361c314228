"""Finds out why jobs failed, and queues them again with changes."""
