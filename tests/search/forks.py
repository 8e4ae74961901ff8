"""Runs the command in processes of its own, forked from one that has done the slow imports."""

import multiprocessing
from contextlib import ExitStack, contextmanager

from torch.distributed import TCPStore

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["accelerate", "timm", "torch._dynamo", "uavkernels.cli", "uavkernels.search"]
)
# A script, as a child cannot import the tests. Its loaders must fork as they usually do.
SCRIPT = """
import multiprocessing, os, sys, torch
from uavkernels.cli import main
multiprocessing.set_start_method(None, force=True)
torch.set_num_threads(1)
os.environ.update(environment)
sys.argv = ["uavkernels", *arguments]
main()
"""


@contextmanager
def started(arguments, **environment):
    """Yields the process, and kills it afterwards if it still runs."""
    names = {"arguments": arguments, "environment": environment}
    process = CONTEXT.Process(target=exec, args=(SCRIPT, names))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_status(process):
    process.join(timeout=400)
    return process.exitcode


def exit_statuses_of_two_ranks(arguments):
    """Gives the ranks what torchrun would: a store to meet at, and their places."""
    store = TCPStore("127.0.0.1", 0, is_master=True)
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(started(arguments, RANK=n, LOCAL_RANK=n, **shared)) for n in "01"
        ]
        return [exit_status(rank) for rank in ranks]
