"""Runs several examples in one torchrun, because starting the processes is most of the time."""

import atexit
import json
import sys
import weakref

from example_runs import call_main
from torch import distributed

# Registered first, so it runs after the examples' own exit handlers.
atexit.register(lambda: print(f"group at exit: {group()}"))
for command in json.loads(sys.argv[1]):
    call_main(*command)
group = weakref.ref(distributed.group.WORLD)
