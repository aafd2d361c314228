"""Remembers: the journal, its snapshot, and the history of ended jobs."""
