"""`submit --snapshot`. freezing.py is the way in, and opens with how a snapshot works."""
