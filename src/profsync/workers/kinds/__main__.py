"""What the guard of a killed capture runs: see llm/guard.py."""

from profsync.workers import kinds
from profsync.workers.kinds.llm.guard import guarded_endpoint

if __name__ == "__main__":
    kinds.finish_abandoned(guarded_endpoint())
