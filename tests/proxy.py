"""This module runs a real nginx on loopback, which serves one or more replicas under /ops and strips that prefix."""

import contextlib
import re
import socket
import subprocess

from harness.server import REPOSITORY, wait_until
from tests.programs import require

SHIPPED = (REPOSITORY / "deploy/nginx.conf").read_text()
# This has nginx's defaults, such as a limit of 1 MB on a body, and only moves its files into the test's folder.
STOCK = """
pid nginx.pid; error_log stderr crit;
events {}
http {
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream opserve { server 127.0.0.1:8001; }
    server {
        listen 127.0.0.1:8080;
        location / { proxy_pass http://opserve/; }
    }
}
"""


def _replaced(pattern, replacement, text):
    text, count = re.subn(pattern, replacement, text)
    assert count == 1, pattern
    return text


@contextlib.contextmanager
def behind_nginx(urls, folder, configuration=SHIPPED):
    """Yield the URL of an nginx in front of one URL or a list of them. Only its addresses and prefix are changed."""
    require("nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    replicas = [urls] if isinstance(urls, str) else urls
    servers = "".join(rf"server {url.removeprefix('http://')}\g<options>;" for url in replicas)
    text = _replaced(r"(server 127\.0\.0\.1:\d+(?P<options>[^;]*);\s*)+", servers, configuration)
    text = _replaced(r"listen 127\.0\.0\.1:8080", f"listen 127.0.0.1:{port}", text)
    (folder / "nginx.conf").write_text(_replaced("location / ", "location /ops/ ", text))
    command = ["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf", "-g", "daemon off; master_process off;"]
    with subprocess.Popen(command) as nginx:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or nginx.poll() is not None)
            assert nginx.poll() is None, "nginx did not start"
            yield f"http://127.0.0.1:{port}/ops"
        finally:
            nginx.terminate()
