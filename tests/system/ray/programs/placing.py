"""Making sure that work starts on certain hosts, though it may go anywhere afterwards."""

import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import ray
from ray.util import placement_group, remove_placement_group

FOLDER, HOSTS = Path(sys.argv[1]), sys.argv[2:]


def leave_one_cpu_on_each():
    """Takes every other CPU, and gives the function that returns them."""
    bundles = [
        {"CPU": cpus, f"node:{node['NodeManagerAddress']}": 0.01}
        for node in ray.nodes()
        if node["Alive"] and "CPU" in node["Resources"]
        if (cpus := node["Resources"]["CPU"] - (node["NodeManagerHostname"] in HOSTS))
    ]
    group = placement_group(bundles)
    assert group.wait(120)
    return lambda: remove_placement_group(group)


def until_the_first_step(give_back):
    def wait():
        while not all((FOLDER / host).exists() for host in HOSTS):
            time.sleep(0.1)
        give_back()

    threading.Thread(target=wait, daemon=True).start()


def step_log():
    """A function that can be sent to workers."""
    folder = FOLDER

    def note(epoch):
        line = {"at": time.time(), "epoch": epoch, "process": [socket.gethostname(), os.getpid()]}
        with open(folder / socket.gethostname(), "a") as file:
            file.write(json.dumps(line) + "\n")

    return note
