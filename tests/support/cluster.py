"""A real `distributed` cluster of worker processes on loopback."""

import os
import signal
from contextlib import contextmanager

from distributed import Client, LocalCluster, WorkerPlugin

from codetok.corpus.readers import json


class ChunkSizePlugin(WorkerPlugin):
    """Copy this process's `CHUNK_BYTES` to every worker, including those that join later."""

    name = "same chunks"

    def __init__(self):
        self.chunk_bytes = json.CHUNK_BYTES

    def setup(self, worker):
        json.CHUNK_BYTES = self.chunk_bytes


@contextmanager
def start_local_cluster(workers=2, **options):
    """Yield a client whose `address` is a valid value for `training.scheduler`."""
    addresses = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, **addresses | options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.address = cluster.scheduler_address
        yield client


def kill_busiest_worker(client):
    keys_by_worker = client.has_what()
    worker = max(keys_by_worker, key=lambda address: len(keys_by_worker[address]))
    os.kill(client.run(os.getpid, workers=[worker])[worker], signal.SIGKILL)
