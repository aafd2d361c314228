"""`web`: an unprivileged server for one person's browser. docs/web.md describes it."""
