"""Processes on loopback, with the environment that torchrun would give them."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import traceback

import torch

PATIENCE_SECONDS = 180


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch_environment(rank, size, port):
    values = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()} | {"OMP_NUM_THREADS": "1"}


def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.distributed.preloaded"])
    return context


def become_a_rank():
    """On a shared core, gloo's thread would wake, displace the one whose lock it needs, and spin for a whole turn."""
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(environment, pipe):
    os.environ.update(environment)
    become_a_rank()
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
            torch.manual_seed(0)
            pipe.send_bytes(pickle.dumps((True, function(*args, **kwargs))))
        except EOFError:
            return
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))


class Cluster:
    def __init__(self, size):
        context, port = fork_server(), free_port()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(launch_environment(rank, size, port), theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def is_alive(self):
        return all(process.is_alive() for process in self.processes)

    def call(self, function, *args, **kwargs):
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
                assert ready, f"Ranks {[self.pipes.index(pipe) for pipe in waiting]} hang."
                passed, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert passed, f"Rank {self.pipes.index(ready[0])} failed:\n{results[ready[0]]}"
        except BaseException:
            self.stop()  # The others may be waiting in a collective.
            raise
        return [results[pipe] for pipe in self.pipes]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
