"""The long-running process beside a worker: HTTP API, capture jobs, triggers and metrics."""
