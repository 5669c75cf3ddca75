"""Taking captures: directly, through a sidecar, from many workers, or until a slow request comes."""
