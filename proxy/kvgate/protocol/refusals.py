"""The errors that the gate gives in more than one place."""

from random import uniform

from kvgate.protocol.errors import GateError
from kvgate_policies.decisions import Reason, Refusal

SHUTTING_DOWN = Refusal(Reason.SHUTTING_DOWN, "The gate is shutting down. Retry.", retry_after_s=1.0)


def cut_by_shutdown() -> GateError:
    """Not a 503, on which a balancer would have the answer generated a second time."""
    return GateError(502, "cut_by_shutdown", "The gate shut down before the answer was complete.")


def no_backend() -> GateError:
    return GateError(
        503, Reason.NO_BACKEND, "No backend can serve this now. Retry shortly.", retry_after_s=uniform(1, 3)
    )


def out_of_descriptors() -> GateError:
    message = "The gate has too many connections open. Retry shortly, or raise its limit on open files."
    return GateError(503, "gate_overloaded", message, retry_after_s=uniform(1, 3))


def unknown_model(name: str, doubt: str = "") -> GateError:
    message = f"The model `{name[:200]}` does not exist. GET /v1/models lists those that do.{doubt}"
    return GateError(404, "model_not_found", message)
