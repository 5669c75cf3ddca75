"""What another process does to the worker that started it. Times are on the machine's monotonic clock."""

import os
import random
import signal
import subprocess
import sys
import time


def start(action, *numbers):
    return subprocess.Popen([sys.executable, "-S", __file__, action, str(os.getpid()), *map(str, numbers)])


def pause(worker, seconds, *moments):
    """Stop it for so long at each moment, as a CPU quota or a frozen container does."""
    for moment in moments:
        time.sleep(max(0, moment - time.monotonic()))
        if os.getppid() != worker:  # It has ended, and its id may be another's by now.
            return
        try:
            os.kill(worker, signal.SIGSTOP)
            time.sleep(seconds)
        finally:
            os.kill(worker, signal.SIGCONT)


def neighbour(worker, seed):
    """Keep a core and the caches busy, with short rests, until it ends."""
    draw, block, rest_at = random.Random(seed), bytearray(16 * 2**20), 0
    while os.getppid() == worker:
        if time.monotonic() > rest_at:
            time.sleep(draw.uniform(0, 0.2))
            rest_at = time.monotonic() + draw.uniform(0.1, 0.8)
        block.reverse()


if __name__ == "__main__":
    action, worker, *numbers = sys.argv[1:]
    {"pause": pause, "neighbour": neighbour}[action](int(worker), *map(float, numbers))
