"""How any error of the gate's becomes a reply."""

import logging
from random import uniform

from aiohttp import web

from kvgate.protocol.dialect import Dialect
from kvgate.protocol.errors import EngineError, GateError
from kvgate.transport.errors import EngineFull, Rejected, Silent, UnsafeHeader, UpstreamError
from kvgate_policies.decisions import Reason

logger = logging.getLogger(__name__)


def error_response(
    http: web.BaseRequest, error: GateError, dialect: Dialect, headers: dict[str, str] | None = None
) -> web.Response:
    response = web.Response(
        status=error.status, body=error.body(dialect), headers=error.headers() | (headers or {})
    )
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    # A 503 should send the client to another gate, and an unread body would be taken for a request.
    if error.status == 503 or not http.content.is_eof():
        response.force_close()
    return response


def as_gate_error(cause: Exception) -> GateError:
    if isinstance(cause, GateError):
        return cause
    if isinstance(cause, EngineFull):
        message = "The engine's own queue is at its limit. Retry shortly, or start the engine without one."
        return GateError(429, Reason.QUEUE_FULL, message, retry_after_s=uniform(1, 3))
    if isinstance(cause, UpstreamError):
        return bad_gateway(cause)
    if isinstance(cause, Rejected):
        return EngineError(cause.status, cause.body)
    if isinstance(cause, UnsafeHeader):
        return GateError(400, "invalid_header", f"The request cannot be forwarded: {cause}.")
    logger.error("A request failed on a bug in the gate", exc_info=cause)
    return GateError(500, "internal_error", "The gate failed. Its log has the cause.")


def bad_gateway(error: UpstreamError) -> GateError:
    if isinstance(error, Silent):
        return GateError(504, "backend_timeout", f"The request was given up: {error}.")
    return GateError(502, "backend_failed", f"The request failed: {error}.")
