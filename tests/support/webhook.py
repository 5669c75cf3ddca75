"""A stand-in for Slack's incoming webhook, with the rules that Slack documents for a message."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T000-B000-sesame"


def _is_valid(message):
    texts = [block["text"] for block in message["blocks"] if block["type"] == "section"]
    fit = all(text["type"] in ("plain_text", "mrkdwn") and 0 < len(text["text"]) <= 3000 for text in texts)
    return fit and 0 < len(message["text"]) <= 40_000 and len(texts) == len(message["blocks"]) <= 50


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        webhook, message = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        webhook.tries += 1
        status = webhook.failures.pop(0) if webhook.failures else 200
        if status is None:
            webhook.closing.wait()
            return
        if not (SECRET in self.path and self.headers["Content-Type"] == "application/json" and _is_valid(message)):
            status = 400
        if status == 200:
            webhook.messages.append(message)
        self.send_response(status)
        self.send_header("Location", self.path)
        self.send_header("Retry-After", "3600" if status == 429 else "soon")
        self.end_headers()

    def log_message(self, *args):
        pass


class Webhook(ThreadingHTTPServer):
    """Use it in a `with`. It first answers with each of `failures`: a status, or None for no answer."""

    def __init__(self, *failures, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}/services/{SECRET}"
        self.failures, self.tries, self.messages = list(failures), 0, []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
