"""Checks of a worker, a spool and a logdir."""
