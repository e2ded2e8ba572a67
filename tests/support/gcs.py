"""The part of Google Cloud Storage's JSON API that its Python client uses for objects, in memory."""

import base64
import itertools
import json
import re
import threading
from typing import NamedTuple

import google_crc32c
from werkzeug.wrappers import Response

BUCKET, PAGE_SIZE = "bucket", 3


class Stored(NamedTuple):
    data: bytes
    generation: int
    metadata: dict


def reply(content, status=200):
    return Response(json.dumps(content), status, mimetype="application/json")


def refusal(status, message):
    return reply({"error": {"code": status, "message": message}}, status)


class FakeGcs:
    url = f"gs://{BUCKET}"

    def __init__(self, serve):
        self.objects, self._uploads, self._generations = {}, [], itertools.count(1)
        self.settings = {}  # of the bucket
        self._lock = threading.Lock()
        self.proxy = serve(self._respond)

    def _respond(self, request):
        path = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(?:/o/?(.*))?", request.path)
        (bucket, key), body = path.groups(), request.get_data()
        if bucket != BUCKET:
            return refusal(404, "The specified bucket does not exist.")
        with self._lock:
            if key is None:
                return reply({"name": bucket} | self.settings)
            if request.path.startswith("/upload"):
                return self._upload(request, body)
            if request.method == "POST":
                return self._compose(key.removesuffix("/compose"), request)
            return self._object(key, request) if key else self._list(request.args)

    def _describe(self, key):
        data, generation, metadata = self.objects[key]
        checksum = base64.b64encode(google_crc32c.Checksum(data).digest()).decode()
        numbers = {"size": str(len(data)), "generation": str(generation)}
        return {"name": key, "metadata": metadata, "crc32c": checksum} | numbers

    def _object(self, key, request):
        if key not in self.objects:
            return refusal(404, f"No such object: {BUCKET}/{key}")
        if request.method == "DELETE":
            del self.objects[key]
            return Response(status=204)
        if request.args.get("alt") != "media":
            return reply(self._describe(key))
        data, generation, _ = self.objects[key]
        response = Response(data, headers={"X-Goog-Generation": str(generation)})
        return response.make_conditional(request, accept_ranges=True, complete_length=len(data))

    def _list(self, query):
        prefix, start = query.get("prefix", ""), query.get("pageToken", "")
        found = {prefix + re.match("[^/]*/?", key[len(prefix) :])[0] for key in self.objects if key.startswith(prefix)}
        names = sorted(name for name in found if name > start)
        page = names[:PAGE_SIZE]
        items = [self._describe(name) for name in page if name in self.objects]
        more = {"nextPageToken": page[-1]} if page != names else {}
        return reply({"items": items, "prefixes": [name for name in page if name not in self.objects]} | more)

    def _store(self, resource, data, query):
        key = resource["name"]
        generation = str(self.objects[key].generation if key in self.objects else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            return refusal(412, "At least one of the pre-conditions you specified did not hold.")
        self.objects[key] = Stored(data, next(self._generations), resource.get("metadata", {}))
        return reply(self._describe(key))

    def _upload(self, request, body):
        if request.args.get("uploadType") == "multipart":
            parts = body.split(b"--" + request.mimetype_params["boundary"].encode())[1:3]
            resource, data = (part.partition(b"\r\n\r\n")[2].removesuffix(b"\r\n") for part in parts)
            return self._store(json.loads(resource), data, request.args)
        if request.method == "POST":
            self._uploads.append((json.loads(body), bytearray(), request.args))
            return Response(headers={"Location": f"{request.base_url}?upload_id={len(self._uploads) - 1}"})
        resource, data, query = self._uploads[int(request.args["upload_id"])]
        start, _, size = map(int, re.findall(r"\d+", request.headers["Content-Range"]))
        data[start:] = body
        if len(data) < size:
            return Response(status=308, headers={"Range": f"bytes=0-{len(data) - 1}"})
        return self._store(resource, bytes(data), query)  # The precondition counts at the last chunk.

    def _compose(self, key, request):
        data = b""
        for source in request.json["sourceObjects"]:
            stored = self.objects.get(source["name"])
            if not stored or source["generation"] != stored.generation:  # Ours always name a generation.
                return refusal(404, f"No such object: {BUCKET}/{source['name']}")
            data += stored.data
        return self._store(request.json["destination"] | {"name": key}, data, request.args)
