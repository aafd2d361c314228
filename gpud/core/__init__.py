"""Decides. Plain state and pure functions: time, ids and GPU readings arrive as arguments."""
