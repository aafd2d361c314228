"""Taking turns on a GPU by suspending: who makes way, who goes on, and why a suspended job waits."""
