"""A stand-in for the XML API that S3 and GCS share, with the habits that no real server here has."""

import email.utils
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class StandInBucket(ThreadingHTTPServer):
    """`objects` takes any key. `write_gap` is the least time between writes to a name. `rate` is in bytes a second.

    With `key_id`, a request that is not signed with that key is refused. `refused` has the statuses of refusals.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.parts, self.written, self.refused = {}, {}, {}, []
        self.write_gap, self.rate, self.key_id = 0, None, ""
        self.has_bulk_delete = True
        self.link = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.s3_env = {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        account = {"gcs_base_url": self.url, "disable_oauth": True}
        self.gcs_key = json.dumps(account | dict.fromkeys(("client_email", "private_key", "private_key_id"), ""))
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, address):
        """Clients time out on purpose."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def handle_any(self):
        bucket, url = self.server, urlsplit(self.path)
        key, query = unquote(url.path)[1:].partition("/")[2], dict(parse_qsl(url.query, keep_blank_values=True))
        body = self.read_body()
        if bucket.key_id not in self.headers.get("Authorization", ""):
            return self.answer(403)
        if "list-type" in query:
            return self.answer(200, self.listing(query))
        if "uploads" in query:
            return self.answer(200, b"<Result><UploadId>1</UploadId></Result>")
        if "partNumber" in query:
            bucket.parts[int(query["partNumber"])] = body
            return self.answer(200)
        if self.command == "POST" and "uploadId" in query:
            bucket.objects[key] = b"".join(bucket.parts.pop(number) for number in sorted(bucket.parts))
            return self.answer(200, b"<Result><ETag>1</ETag></Result>")
        if self.command == "POST" and not bucket.has_bulk_delete:
            return self.answer(400, b"<Error><Code>NotImplemented</Code></Error>")
        if self.command == "POST":  # S3's removal of several keys.
            key = body.decode().partition("<Key>")[2].partition("</Key>")[0]
            bucket.objects.pop(key, None)
            return self.answer(200, f"<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>".encode())
        if self.command == "DELETE":
            return self.answer(404 if bucket.objects.pop(key, None) is None else 204)
        return self.put(key, body) if self.command == "PUT" else self.get(key)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def read_body(self):
        body, size = bytearray(), int(self.headers.get("Content-Length", 0))
        while piece := self.rfile.read(min(size - len(body), 2**16)):
            body += piece
            with self.server.link:
                time.sleep(len(piece) / self.server.rate if self.server.rate else 0)
        return bytes(body)

    def put(self, key, body):
        bucket = self.server
        if key in bucket.objects and ("If-None-Match" in self.headers or "x-goog-if-generation-match" in self.headers):
            return self.answer(412)
        if key in bucket.written and time.monotonic() - bucket.written[key] < bucket.write_gap:
            return self.answer(429)
        bucket.objects[key], bucket.written[key] = body, time.monotonic()
        return self.answer(200)

    def get(self, key):
        if (data := self.server.objects.get(key)) is None:
            return self.answer(404)
        if "Range" not in self.headers:
            return self.answer(200, data, ETag=_tag(data))
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        part = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return self.answer(206, data[first : last + 1], ETag=_tag(data), **part)

    def listing(self, query):
        prefix, found = query.get("prefix", ""), {}
        for key, data in sorted(self.server.objects.items()):
            if key.startswith(prefix) and key > query.get("start-after", ""):
                name, deeper, _ = key.removeprefix(prefix).partition("/")
                if deeper and "delimiter" in query:
                    found[name + "/"] = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
                else:
                    about = f"<Size>{len(data)}</Size><ETag>{_tag(data)}</ETag>"
                    about += "<LastModified>2026-01-01T00:00:00Z</LastModified>"
                    found[key] = f"<Contents><Key>{escape(key)}</Key>{about}</Contents>"
        return f"<ListBucketResult>{''.join(sorted(found.values()))}</ListBucketResult>".encode()

    def answer(self, status, body=b"", **headers):
        if status in (403, 429):
            self.server.refused.append(status)
        self.send_response(status)
        usual = {"Content-Length": len(body), "ETag": "1", "Last-Modified": email.utils.formatdate(usegmt=True)}
        for name, value in (usual | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


def _tag(data):
    return hashlib.md5(data).hexdigest()
