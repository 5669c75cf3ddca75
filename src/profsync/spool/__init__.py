"""The folder where a worker writes: what is in it, who owns each part, and how big it may grow."""
