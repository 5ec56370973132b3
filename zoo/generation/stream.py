"""A reply as it is being written."""

from collections.abc import Generator, Iterator

from zoo.errors import InputError
from zoo.generation.reply import Reply
from zoo.generation.transcript import Piece


class Stream:
    """Yields the pieces of `reply.text`. `pieces()` yields the reasoning too, each piece marked as one or the other."""

    def __init__(self, pieces: Generator[Piece, None, Reply]) -> None:
        self._reply: Reply | None = None
        self._pieces = self._follow(pieces)

    def _follow(self, pieces: Generator[Piece, None, Reply]) -> Iterator[Piece]:
        self._reply = yield from pieces

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self._pieces if not piece.reasoning)

    def pieces(self) -> Iterator[Piece]:
        return self._pieces

    @property
    def reply(self) -> Reply:
        """The whole reply. Asking for it early generates the rest."""
        for _ in self._pieces:
            pass
        if self._reply is None:
            raise InputError("this stream was interrupted, so it has no reply")
        return self._reply
