"""The stated limits. Past one, profsync refuses quickly and names it."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

CAPTURE_SECONDS = 60.0  # The default of --max-duration.
CAPTURE_WARNING_SECONDS = 10.0
HUNT_SECONDS = 86400.0
ATTEMPTS = 10
XPLANE_BYTES = 2 * GIB - 1  # Protobuf's own limit: no viewer reads more.
JSON_BYTES = 16 * GIB  # Unpacked. The default of --max-json-size.
JSON_EVENT_BYTES = 64 * MIB
JSON_DEPTH = 100
REQUEST_BODY_BYTES = 64 * KIB
MANIFEST_BYTES = 16 * MIB
NAME_LENGTH = 128
LABELS = 32
LABEL_VALUE_LENGTH = 256
HOSTS = 1000
FORWARDED_PODS = 50  # Each takes three kubectl processes.
