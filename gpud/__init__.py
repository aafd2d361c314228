"""The daemon that owns the allocation table of a shared GPU server."""
