"""A real server in a process of its own, on a free port of the loopback address."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send(self, path, body=b"", headers=None, method="POST"):
        with contextlib.closing(self.connect()) as connection:
            return exchange(connection, path, body, headers, method)

    def ok(self, path, **fields):
        status, body = self.send(path, fields)
        assert status == 200, body
        return body.decode() if path == "/generate" else json.loads(body)

    def get(self, **fields):
        return self.ok("/get", **fields)["text"]


def exchange(connection, path, body, headers=None, method="POST"):
    content = json.dumps(body) if isinstance(body, dict) else body
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # as `curl -d` says
    connection.request(method, path, content, form | (headers or {}))
    response = connection.getresponse()
    return response.status, response.read()


@contextlib.contextmanager
def serving(checkpoint, *flags, env=None, before=""):
    """`before` is Python to run in the server's process first."""
    program = f"{before}\nimport sys, rnnlm.cli\nsys.exit(rnnlm.cli.main())"
    arguments = ["serve", "--checkpoint", checkpoint, "--port", 0, *flags]
    command = [sys.executable, "-c", program, *map(str, arguments)]
    environment = os.environ | (env or {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            while not (port := re.search(r"Serving on \S+:(\d+)\n.*\n", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            yield Server(process, int(port[1]))
        finally:
            process.terminate()
        said = process.stderr.read()
        assert "Traceback" not in said, said
