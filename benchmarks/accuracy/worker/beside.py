"""What another process does to the worker that started it, for so many seconds at each of some moments.

Moments are on the machine's monotonic clock.
"""

import os
import signal
import subprocess
import sys
import time


def start(action, seconds, moments):
    numbers = map(str, (os.getpid(), seconds, *moments))
    return subprocess.Popen([sys.executable, "-I", "-S", __file__, action, *numbers])


def pause(worker, seconds):
    """Stop it, as a CPU quota or a frozen container does."""
    try:
        os.kill(worker, signal.SIGSTOP)
        time.sleep(seconds)
    finally:
        os.kill(worker, signal.SIGCONT)


def spin(worker, seconds):
    """Keep a core busy."""
    block, until = bytearray(2**18), time.monotonic() + seconds
    while time.monotonic() < until:
        block.reverse()


if __name__ == "__main__":
    action, worker = {"pause": pause, "spin": spin}[sys.argv[1]], int(sys.argv[2])
    seconds, *moments = map(float, sys.argv[3:])
    for moment in moments:
        time.sleep(max(0, moment - time.monotonic()))
        if os.getppid() != worker:  # It has ended, and its id may be another's by now.
            break
        action(worker, seconds)
