"""Python imports this as it starts, since its folder is first in the job's PYTHONPATH. Even Python 2 can read it."""

import sys

OLDEST = (3, 7)

if __name__ == "sitecustomize":
    if sys.version_info[:2] >= OLDEST:
        __import__("_gpud_snapshot.startup").startup.start()
    else:
        sys.stderr.write("gpud: a snapshot needs Python 3.7, so " + sys.executable + " runs the code as it is now\n")
