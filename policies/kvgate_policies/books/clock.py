"""An engine's step count. Every running sequence gains a token a step, so one clock follows them all.

Streams drive it while there are any, by their events; otherwise time does. Either way the engine's
own token counter corrects it, since an event is not always a token.
"""

from itertools import chain, islice

from kvgate_policies.books.ledger import Lease
from kvgate_policies.ticket import Ticket

_WITNESSES = 2
"""From each end: the oldest streams are the last to be preempted, the newest the last to end."""
_TOLERANCE = 0.25
_TOLERANCE_STEPS = 4


class StepClock:
    def __init__(self) -> None:
        self.steps = 0.0
        self.sequences = 0
        """Those that are answering."""
        self.context_read = 0.0
        """The context of every sequence, summed over every step so far."""
        self._context_at_zero = 0.0
        self._ticks = 0
        self._streams: dict[Ticket, int] = {}
        self._decode_s = 0.0
        self._counted_steps = 0.0
        self._counted_tokens = 0.0

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    @property
    def context_tokens(self) -> float:
        return max(self._context_at_zero + self.sequences * self.steps, 0.0) if self.sequences else 0.0

    def join(self, lease: Lease) -> None:
        self.sequences += lease.sequences
        self._context_at_zero += lease.context_tokens - lease.sequences * lease.first_step
        self._counted_tokens += lease.sequences
        if lease.ticket.streamed and lease.sequences == 1:
            self._streams[lease.ticket] = self._ticks - lease.ticket.events

    def leave(self, lease: Lease) -> None:
        self.sequences -= lease.sequences
        self._context_at_zero -= lease.context_tokens - lease.sequences * lease.first_step
        self._streams.pop(lease.ticket, None)

    def advance(self, decode_s: float, step_s: float) -> None:
        """`decode_s` is the time so far that did not go to prefill."""
        if self._streams:
            streams = self._streams.items()
            witnesses = chain(islice(streams, _WITNESSES), islice(reversed(streams), _WITNESSES))
            ticks = max(self._ticks, *(joined + ticket.events for ticket, joined in witnesses))
            steps, self._ticks = float(ticks - self._ticks), ticks
        else:
            steps = max(decode_s - self._decode_s, 0.0) / step_s if self.sequences else 0.0
        self._decode_s = max(decode_s, self._decode_s)
        self._add(steps)
        self._counted_steps += steps
        self._counted_tokens += steps * self.sequences

    def correct(self, generated_tokens: int | None) -> None:
        """Take the engine's count since the last call, or None if it cannot be relied on."""
        if generated_tokens is not None and self.sequences:
            missed = (generated_tokens - self._counted_tokens) / self.sequences
            if not self._streams:
                self._add(max(missed, -self._counted_steps))
            elif missed > _TOLERANCE * self._counted_steps + _TOLERANCE_STEPS:
                self._add(missed)
        self._counted_steps = self._counted_tokens = 0.0

    def _add(self, steps: float) -> None:
        self.context_read += steps * self.context_tokens
        self.steps += steps
