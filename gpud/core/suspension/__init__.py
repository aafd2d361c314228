"""Suspending one job: whether it can be, and the steps there and back. The scheduler decides when."""
