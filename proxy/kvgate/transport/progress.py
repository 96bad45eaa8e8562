"""Follows a stream's progress by counting its events, unparsed."""

from collections.abc import Callable

from kvgate_policies.ticket import Ticket


class Progress:
    __slots__ = (
        "_marks_first_token",
        "_on_first_token",
        "_ticket",
        "first_token_s",
        "last_event_s",
        "worst_gap_s",
    )

    def __init__(
        self, ticket: Ticket, marks_first_token: Callable[[bytes], bool], on_first_token: Callable[[], None]
    ) -> None:
        """`marks_first_token` is asked of each run of whole events until it says yes."""
        self._ticket = ticket
        self._marks_first_token = marks_first_token
        self._on_first_token = on_first_token
        self.first_token_s: float | None = None
        """By `time.monotonic`, as is `last_event_s`."""
        self.last_event_s = 0.0
        self.worst_gap_s = 0.0
        """The longest wait between two events after the first token."""

    def note(self, events: bytes, now_s: float) -> bool:
        """Count a run of whole events, and say whether the engine has made progress."""
        # JSON holds no raw newline, so this finds only real data lines, and no keep-alive comment.
        count = events.count(b"\ndata:") + events.startswith(b"data:")
        if not count:
            return False
        if self.first_token_s is None:
            return self._look_for_first_token(events, now_s)
        self._ticket.events += count
        if now_s - self.last_event_s > self.worst_gap_s:
            self.worst_gap_s = now_s - self.last_event_s
        self.last_event_s = now_s
        return True

    def _look_for_first_token(self, events: bytes, now_s: float) -> bool:
        if not self._marks_first_token(events):
            return False
        self.first_token_s = self.last_event_s = now_s
        self._on_first_token()
        one_by_one = iter(events.replace(b"\r\n", b"\n").split(b"\n\n"))
        for event in one_by_one:
            if self._marks_first_token(event + b"\n\n"):
                break
        self._ticket.events += sum(event.startswith(b"data:") or b"\ndata:" in event for event in one_by_one)
        return True
