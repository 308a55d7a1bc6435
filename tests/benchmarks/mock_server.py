"""A tiny streaming chat server. As a peer script: mock_server.py BEHAVIOUR MODEL [PORT]."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ENTRY = '{"title": "Names", "topic": "syntax", "difficulty": 1, "for_beginners": true}'


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        behaviour, wants_json = self.server.behaviour, "response_format" in request
        if wants_json and behaviour == "refuses":
            self.send_error(400, "no grammars")
            return
        obeys = behaviour != "ignores"
        pieces = [ENTRY[:9], ENTRY[9:]] if wants_json and obeys else ["Hello", " there"]
        written = request["max_tokens"] if request.get("ignore_eos") and obeys else 6
        events = [{"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": None}]
        events += [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
        if behaviour == "errs":
            events.append({"error": {"message": "engine died"}})
        if behaviour != "counts nothing":
            events.append({"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": written}})
        lines = [*map(json.dumps, events), *([] if behaviour == "hangs up" else ["[DONE]"])]
        self.do_GET()
        self.wfile.write((": ping\r\n\r\n" + "".join(f"data: {line}\r\n\r\n" for line in lines)).encode())


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, behaviour="works", port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.behaviour, self.requests = behaviour, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *_):
        """The client drops its other connections when one request fails."""


if __name__ == "__main__" and len(sys.argv) == 4:
    if sys.argv[1] == "crashes":
        sys.exit("out of memory")
    # A worker that outlives its parent and leaves its process group; MODEL is the file that gets its id.
    worker = subprocess.Popen(["sleep", "60"], start_new_session=True)
    Path(sys.argv[2]).write_text(str(worker.pid))
    MockServer(sys.argv[1], int(sys.argv[3])).serve_forever()
