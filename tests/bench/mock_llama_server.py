"""Stands in for llama-server. What it does is set by the environment variable MOCK_SERVER."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

BEHAVIOUR = os.environ["MOCK_SERVER"]


class Handler(BaseHTTPRequestHandler):
    loading = True

    def do_GET(self):
        self.reply(503 if Handler.loading else 200, {"status": "ok"})
        Handler.loading = False

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if BEHAVIOUR == "hang":
            time.sleep(600)
        timings = {"prompt_ms": 500, "predicted_ms": 2000}
        if "--model-draft" in sys.argv:
            timings |= {"draft_n": 4, "draft_n_accepted": 3}
        tokens = [request["prompt"][-1]] * request["n_predict"]
        self.reply(200, {"tokens": tokens, "timings": timings})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if BEHAVIOUR == "crash":
    sys.exit("unknown argument")
print("system_info: n_threads = 2 | CPU : SSE3 = 1 | AVX2 = 0 |", flush=True)
host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
HTTPServer((host, int(port)), Handler).serve_forever()
