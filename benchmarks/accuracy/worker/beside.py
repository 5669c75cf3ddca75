"""What another process does to a worker. Times are on the machine's monotonic clock."""

import os
import random
import signal
import subprocess
import sys
import time


def start(action, *numbers):
    return subprocess.Popen([sys.executable, "-S", __file__, action, *map(str, numbers)])


def pause(seconds, *moments):
    """Stop the parent for so long at each moment, as a CPU quota or a frozen container does."""
    parent = os.getppid()
    for moment in moments:
        time.sleep(max(0, moment - time.monotonic()))
        try:
            os.kill(parent, signal.SIGSTOP)
            time.sleep(seconds)
        finally:
            os.kill(parent, signal.SIGCONT)


def neighbour(seed):
    """Keep a core and the caches busy, with short rests, until the parent ends."""
    parent, draw, block = os.getppid(), random.Random(seed), bytearray(16 * 2**20)
    while os.getppid() == parent:
        until = time.monotonic() + draw.uniform(0.1, 0.8)
        while time.monotonic() < until:
            block.reverse()
        time.sleep(draw.uniform(0, 0.2))


if __name__ == "__main__":
    {"pause": pause, "neighbour": neighbour}[sys.argv[1]](*map(float, sys.argv[2:]))
