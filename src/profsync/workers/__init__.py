"""Talking to a worker: its profiler, its metrics page, and finding it."""
