"""Follows a stream's progress by counting its events, unparsed."""

from collections.abc import Callable

from kvgate.protocol.dialect import Dialect
from kvgate.routes.keep_alives import COMMENT


class Progress:
    __slots__ = (
        "_dialect",
        "_heard_s",
        "_on_first_token",
        "_on_keep_alive",
        "counter",
        "first_token_s",
        "last_event_s",
        "worst_gap_s",
    )

    def __init__(self, dialect: Dialect, on_first_token: Callable[["Progress"], None]) -> None:
        self._dialect = dialect
        self._on_first_token = on_first_token
        self._on_keep_alive: Callable[[float], None] | None = None
        self._heard_s = 0.0
        self.counter: list[int] | memoryview = [0]
        """Its one item is the number of events after the first token. `on_first_token` may replace it."""
        self.first_token_s: float | None = None
        """By `time.monotonic`, as is `last_event_s`."""
        self.last_event_s = 0.0
        self.worst_gap_s = 0.0
        """The longest wait between two events after the first token."""

    def time_keep_alives(self, head_s: float, on_keep_alive: Callable[[float], None]) -> None:
        """`on_keep_alive` is given the silence before each keep-alive comment of the engine's."""
        self._heard_s, self._on_keep_alive = head_s, on_keep_alive

    def note(self, events: bytes, now_s: float) -> bool:
        """Count a run of whole events, and say whether the engine has made progress."""
        if self.first_token_s is None:
            return self._look_for_first_token(events, now_s)
        # JSON holds no raw newline, so this finds only real data lines, and no keep-alive comment.
        count = events.count(b"\ndata:") + events.startswith(b"data:")
        if not count:
            self._note_no_token(events, now_s)
            return False
        self.counter[0] += count
        if now_s - self.last_event_s > self.worst_gap_s:
            self.worst_gap_s = now_s - self.last_event_s
        self.last_event_s = now_s
        return True

    def _look_for_first_token(self, events: bytes, now_s: float) -> bool:
        _, mark, after = events.replace(b"\r\n", b"\n").partition(self._dialect.first_token_mark)
        if not mark:
            self._note_no_token(events, now_s)
            return False
        self.first_token_s = self.last_event_s = now_s
        self._on_first_token(self)
        self.note(after.partition(b"\n\n")[2], now_s)
        return True

    def _note_no_token(self, events: bytes, now_s: float) -> None:
        if events == COMMENT and self._on_keep_alive is not None:
            self._on_keep_alive(now_s - max(self._heard_s, self.last_event_s))
        self._heard_s = now_s
