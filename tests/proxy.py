"""A real nginx on loopback, which serves a service under /ops and strips that prefix."""

import contextlib
import socket
import subprocess

from harness.server import wait_until
from tests.programs import require

CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; client_max_body_size 0;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /ops/ {{ proxy_pass {url}/; proxy_redirect off; proxy_set_header Host $http_host; }}
    }}
}}
"""


@contextlib.contextmanager
def behind_nginx(url, folder):
    require("nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIGURATION.format(port=port, url=url))
    with subprocess.Popen(["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as nginx:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or nginx.poll() is not None)
            yield f"http://127.0.0.1:{port}/ops"
        finally:
            nginx.terminate()
