"""The client of gpud, the daemon that shares a Linux server's GPUs."""

__version__ = "0.1.0"
