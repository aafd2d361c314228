"""What the page shows: the hosts' answers, put together for it."""
