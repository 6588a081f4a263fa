"""A server on loopback that stands in for the Hub or a tracker, and a way to run a script against it."""

import gzip
import json
import os
import re
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

from samerun.diagnose.lab.launch import environment_for
from samerun.record import supervision
from samerun.record.plan import CheckPlan, Plan


@dataclass
class Request:
    method: str
    path: str
    body: str

    def matches(self, pattern):
        return re.search(pattern, f"{self.method} {self.path} {self.body}", re.DOTALL)

    def __repr__(self):
        return f"{self.method} {self.path} {self.body[:150]!r}"


class _Handler(BaseHTTPRequestHandler):
    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _serve(self):
        body = self._body()
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        request = Request(self.command, unquote(self.path), body.decode(errors="replace"))
        self.server.requests.append(request)
        answer = next((each for pattern, each in self.server.answers.items() if request.matches(pattern)), {})
        answer = answer(request) if callable(answer) else answer
        status, headers, content = answer if isinstance(answer, tuple) else (200, {}, answer)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        pass


class Service(ThreadingHTTPServer):
    """`answers` maps a pattern for "METHOD path body" to JSON, bytes, (status, headers, either) or a function."""

    def __init__(self, project):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.project, self.url = project, f"http://127.0.0.1:{self.server_port}"
        self.answers, self.requests = {}, []
        home = project.folder.parent / "home"
        home.mkdir()
        # No login of the developer's is found, and a request for any other host ends here too.
        kept = {name: project.environment[name] for name in ("PATH", "SAMERUN_CACHE")}
        proxies = {"http_proxy": self.url, "https_proxy": self.url, "no_proxy": "127.0.0.1,localhost"}
        project.environment = {**kept, **proxies, "HOME": str(home), "TMPDIR": str(home), "DO_NOT_TRACK": "1"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def got(self, pattern):
        return [each for each in self.requests if each.matches(pattern)]

    def plain(self, *command):
        """The control: run the command without samerun."""
        self.requests.clear()
        done = self.project.call(*command or (sys.executable, "train.py"))
        print(done.stdout, done.stderr, *self.requests, sep="\n")  # pytest shows it when the test fails
        return done

    def rerun(self, *command):
        """Run the command as a diagnosis does, but to its end. It must succeed. Returns its output."""
        record = self.project.folder.parent / "record"
        record.mkdir(exist_ok=True)
        plan = Plan(CheckPlan(), supervisor=os.getpid())
        (record / "plan.json").write_text(plan.to_json())
        (record / supervision.RUNNING_FILE).write_text(supervision.machine())
        users = self.project.environment
        with mock.patch.dict(os.environ, users, clear=True):
            self.project.environment = environment_for(plan, record / "plan.json")
        done = self.plain(*command)
        self.project.environment = users
        assert done.returncode == 0
        assert not [path for path in record.iterdir() if path.is_dir()], "a tracker wrote into the record"
        return done.stdout
