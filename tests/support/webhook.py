"""A stand-in for a chat service's incoming webhook, with the rules that the service documents for a message."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T000-B000-sesame"


def _slack_takes(message):
    texts = [block["text"] for block in message["blocks"] if block["type"] == "section"]
    fit = all(text["type"] in ("plain_text", "mrkdwn") and 0 < len(text["text"]) <= 3000 for text in texts)
    return fit and 0 < len(message["text"]) <= 40_000 and len(texts) == len(message["blocks"]) <= 50


def _size(message):
    return len(json.dumps(message, ensure_ascii=False).encode())


def _google_chat_takes(message):
    return message.keys() == {"text"} and _size(message) <= 32_000


def _teams_takes(message):
    kinds = [(card["contentType"], card["content"]["type"]) for card in message.get("attachments", [])]
    return kinds == [("application/vnd.microsoft.card.adaptive", "AdaptiveCard")] and _size(message) <= 28_000


_TAKES = {"slack": _slack_takes, "google_chat": _google_chat_takes, "teams": _teams_takes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        webhook, message = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        webhook.tries += 1
        status = webhook.failures.pop(0) if webhook.failures else 200
        if status is None:
            webhook.closing.wait()
            return
        if not (SECRET in self.path and self.headers["Content-Type"] == "application/json" and webhook.takes(message)):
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

    def __init__(self, *failures, host="127.0.0.1", service="slack"):
        super().__init__((host, 0), _Handler)
        self.takes = _TAKES[service]
        self.url = f"http://{host}:{self.server_port}/services/{SECRET}"
        self.failures, self.tries, self.messages = list(failures), 0, []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
