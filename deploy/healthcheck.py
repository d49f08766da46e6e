"""This is the image's HEALTHCHECK. It exits with 0 if the service is ready, and uses the standard library alone."""

import http.client
import os
import ssl
import sys

address = ("127.0.0.1", int(os.environ.get("OPSERVE_PORT") or 8000))
if os.environ.get("OPSERVE_TLS_CERT"):
    # The certificate names the public host, not loopback, and the probe sends no secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(*address, timeout=4, context=context)
else:
    connection = http.client.HTTPConnection(*address, timeout=4)

try:
    connection.request("GET", "/health/ready")
    reply = connection.getresponse()
    sys.exit(0 if reply.status == 200 else f"not ready: {reply.status} {reply.read(500).decode(errors='replace')}")
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"no answer on port {address[1]}: {error}")
