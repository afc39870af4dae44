"""Runs several examples in one torchrun, because starting the processes is most of the time."""

import json
import sys

import torch.distributed as dist
from example_runs import call_main

dist.init_process_group("gloo")
for command in json.loads(sys.argv[1]):
    call_main(*command)
dist.destroy_process_group()
