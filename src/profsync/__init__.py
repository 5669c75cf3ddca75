"""Get a profile off a serving pod and into TensorBoard, and learn why the slow requests were slow."""

__version__ = "0.1.0"
