"""Reads GPUs, real or simulated, from a process of their own."""
