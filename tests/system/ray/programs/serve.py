"""Serve with a replica on each of some hosts. It answers with its word and the replica's host."""

import os
import socket

import placing
import ray
import ray.serve

WORD = placing.FOLDER.name
ray.init()


@ray.serve.deployment(num_replicas=len(placing.HOSTS))
def answer():
    return f"{WORD} {socket.gethostname()}"


give_back = placing.leave_one_cpu_on_each()
if "SERVE_HOST" in os.environ:
    ray.serve.start(http_options={"host": os.environ["SERVE_HOST"]})
ray.serve.run(answer.bind())
give_back()
