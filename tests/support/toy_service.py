"""The toy retriever behind HTTP, on a port of the loopback."""

import base64
import io
import time

import numpy as np
import torch
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image

from cig_core.data.preprocessing import to_tensor
from tests.support.reference import unit
from tests.support.toys import Linear


class ToyService:
    """`script` holds responses that come before the real ones. `seen` keeps each request's time, headers and fields."""

    def __init__(self, gallery):
        self.model, self.script, self.seen, self.app = Linear(), [], [], FastAPI()
        self.files = sorted(gallery.iterdir())
        self.failure = lambda pictures: None  # a response in place of the answer, for these pictures
        self.app.add_route("/{path:path}", self.answer, methods=["POST"])

    async def answer(self, request: Request):
        if request.url.path == "/form":
            form = await request.form()
            fields, uploads = dict(form), [await each.read() for each in form.getlist("image")]
        else:
            fields = await request.json()
            encoded = fields.get("images") or [fields.get("input", {}).get("picture", "").partition(",")[2]]
            uploads = list(map(base64.b64decode, encoded))
        self.address, self.port = request.scope["raw_path"] + b"?" + request.scope["query_string"], request.client.port
        self.seen.append((time.time(), request.headers, fields))
        if self.script:
            scripted = self.script.pop(0)
            return scripted if isinstance(scripted, Response) else await scripted()
        if failure := self.failure(torch.stack([to_tensor(Image.open(io.BytesIO(each))) for each in uploads])):
            return failure
        embedded = self.embed(map(io.BytesIO, uploads))
        ranks = np.argsort(-embedded @ self.embed(self.files).T, kind="stable")[:, : int(fields.get("k", 6))]
        hits = [[{"id": self.files[row].stem} for row in rows] for rows in ranks]
        return JSONResponse({"results": hits[0], "each": hits, "vectors": embedded.tolist()})

    def embed(self, files):
        """It squashes a picture that is not square."""
        pictures = [to_tensor(Image.open(file).resize((8, 8))) for file in files]
        return unit(self.model.embed_gallery(torch.stack(pictures)))


def status(code, **headers):
    return Response(status_code=code, headers={name.replace("_", "-"): value for name, value in headers.items()})


def service_file(folder, url, *lines, name="service.toml"):
    (folder / name).write_text("\n".join(["[service]", f'url = "{url}"', "image-size = 8", "rate = 1000", *lines]))
    return folder / name
