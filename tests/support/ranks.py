"""Real ranks under torchrun. One launch serves many tests: its ranks wait for functions to call."""

import os
import socket
import subprocess
import sys
import traceback
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener
from pathlib import Path

import psutil

from olmo_train.base.errors import UserError

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 300
MOST_THREADS = 100  # A gloo group has three.
LOADED_TORCHRUN = """
from olmo_train.cli.ranks import load_torch
load_torch()
from torch.distributed.run import main
main()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(n_ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={n_ranks}"]
    return [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *map(str, arguments)]


def kill_tree(process):
    """torchrun puts each rank in a session of its own, so a process group would miss them."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()
    process.wait()


class Ranks:
    def __init__(self, size):
        with Listener(family="AF_UNIX", backlog=size) as listener:
            listener._listener._socket.settimeout(TIMEOUT_SECONDS)
            # Forked from a launcher that has loaded torch, the ranks need not each load it again.
            options = torchrun(size, "--start-method=fork", "--run-path", __file__, listener.address)[3:]
            self.launcher = subprocess.Popen([sys.executable, "-c", LOADED_TORCHRUN, *options])
            connections = [listener.accept() for _ in range(size)]
        self.connections = sorted(connections, key=lambda connection: connection.recv())
        self.processes = psutil.Process(self.launcher.pid).children()

    @contextmanager
    def awake(self):
        """Each gloo group polls on a thread of its own. Between calls, those would take most of two cores."""
        for process in self.processes:
            process.resume()
        try:
            yield
        finally:
            for process in self.processes if self.launcher.poll() is None else ():
                process.suspend()

    def are_crowded(self):
        """A rank keeps the groups of every layout that it has run, and their polling slows the later ones."""
        return self.launcher.poll() is None and self.processes[0].num_threads() > MOST_THREADS

    def call(self, function, *arguments):
        """Each rank's result. A UserError is raised here only if every rank raised it."""
        environment = {key: value for key, value in os.environ.items() if key.startswith(("AWS_", "OLMO_TRAIN_"))}
        for connection in self.connections:
            connection.send((function, arguments, environment))
        results = []
        for connection in self.connections:
            try:
                answer = connection.recv() if connection.poll(TIMEOUT_SECONDS) else RuntimeError("a rank hung")
            except EOFError:
                answer = RuntimeError("a rank died")
            if isinstance(answer, RuntimeError):
                kill_tree(self.launcher)
                raise answer
            results.append(answer)
        if errors := [result for result in results if isinstance(result, UserError)]:
            assert len(errors) == len(results), f"only some ranks raised {errors[0]}"
            raise errors[0]
        return results


def serve(address):
    connection = Client(address)
    connection.send(int(os.environ["RANK"]))
    while True:
        try:
            function, arguments, environment = connection.recv()
        except EOFError:
            os._exit(0)
        os.environ.update(environment)
        try:
            connection.send(function(*arguments))
        except UserError as error:
            connection.send(error)
        except Exception:
            connection.send(RuntimeError(traceback.format_exc()))


_launched = {}


def on_ranks(size, function, *arguments):
    """One rank is this process."""
    if size == 1:
        return [function(*arguments)]
    if size not in _launched or _launched[size].launcher.poll() is not None:
        _launched[size] = Ranks(size)
    with _launched[size].awake():
        return _launched[size].call(function, *arguments)


def stop_all(keep=()):
    """Ranks of the sizes in `keep` stay, unless a new launch would be faster."""
    for size, ranks in list(_launched.items()):
        if size not in keep or ranks.are_crowded():
            kill_tree(_launched.pop(size).launcher)


if __name__ == "__main__":
    serve(sys.argv[1])
