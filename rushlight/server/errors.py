"""Failures in the shape that OpenAI's clients expect."""

import json

from starlette.responses import Response

from rushlight.errors import RushlightError, log

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """The library's own errors are the caller's to mend. Of any other, only the server's log has the details."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, RushlightError):
            return cls(400, str(error))
        log.error("a request failed: %r", error)
        return cls(500, "the server failed to answer; its log has the cause")

    def body(self) -> bytes:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return json.dumps(
            {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
        ).encode()

    def response(self) -> Response:
        return Response(self.body(), self.status, HEADERS.get(self.status), "application/json")
