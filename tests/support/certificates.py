"""Self-signed certificates for loopback."""

from tests.support.environments import program
from tests.support.processes import run


def certificate(folder, name):
    """Return the paths of a certificate for `name` and 127.0.0.1, which is its own CA, and of its key."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-days", "2"]
    subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name},IP:127.0.0.1"]
    run([program("openssl"), *request, *subject, "-out", cert, "-keyout", key])
    return cert, key
