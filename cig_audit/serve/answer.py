"""The body of an answer to POST /search."""

from pydantic import BaseModel


class Found(BaseModel):
    id: str
    votes: int


class Answer(BaseModel):
    results: list[Found]
