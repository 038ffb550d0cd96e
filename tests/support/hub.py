"""A mirror of the Hugging Face Hub on loopback, with one repository. It lists the branch, but not its commit."""

import json
import os
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, repository, files, cache):
        super().__init__(("127.0.0.1", 0), Routes)
        self.repository, self.files = repository, files
        self.fetched, self.withheld = set(), set()
        # huggingface_hub reads these when it is imported, so a client needs a process of its own.
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        self.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(cache)}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path):
        api = f"/api/models/{self.repository}"
        if path in (api, f"{api}/revision/main"):
            siblings = [{"rfilename": name} for name in self.files]
            return json.dumps({"id": self.repository, "sha": COMMIT, "siblings": siblings}).encode()
        if path == f"{api}/tree/main":
            tree = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in self.files]
            return json.dumps(tree).encode()
        for name in self.files.keys() - self.withheld:
            if path in (f"/{self.repository}/resolve/{revision}/{name}" for revision in ("main", COMMIT)):
                self.fetched.add(name)
                return self.files[name]
        return b""


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.answer(self.path.partition("?")[0])
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        if body:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", sha256(body).hexdigest())
        elif self.server.repository not in self.path:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
