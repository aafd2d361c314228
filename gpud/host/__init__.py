"""Acts on Linux: processes, accounts and systemd."""
