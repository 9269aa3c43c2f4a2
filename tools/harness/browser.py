"""Opening a page of a folder in headless Chromium, from a server on this machine alone."""

import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync""".split()  # noqa: SIM905
_PAGE = """<!DOCTYPE html>
<script type="importmap">{imports}</script>
<body><script type="module">
const script = async () => {{ {script} }};
const answer = await script().then((result) => ({{ result }}), (error) => ({{ error: `${{error}}` }}));
fetch("/", {{ method: "POST", body: JSON.stringify(answer) }});
</script>
"""


def evaluate(
    folder: Path, script: str, imports: Mapping[str, str] | None = None, flags: Sequence[str] = (), timeout: float = 120
):
    """Run the body of an async function in a page beside the folder's files, and give what it returns."""
    page, answers = _PAGE.format(imports=json.dumps({"imports": imports or {}}), script=script), queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".mjs": "text/javascript", ".js": "text/javascript", ".wasm": "application/wasm"}

        def do_GET(self):
            if self.path != "/":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write(page.encode())

        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def end_headers(self):
            # An isolated page has a finer clock.
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            super().end_headers()

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        as_root = ["--no-sandbox"] * (os.geteuid() == 0)  # without which Chromium refuses to start
        address = f"http://127.0.0.1:{server.server_port}/"
        command = [CHROMIUM, *_FLAGS, *as_root, *flags, f"--user-data-dir={profile}", address]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, process_group=0) as browser:
            try:
                answer = answers.get(timeout=timeout)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer.get("result")
