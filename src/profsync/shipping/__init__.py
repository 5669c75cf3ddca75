"""Moving profile files from a source into a logdir: scan, watch, check, derive."""
