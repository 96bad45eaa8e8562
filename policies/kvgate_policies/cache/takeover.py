"""The minutes in which one engine passes from one gate to another, or to the next run of the same one.

Neither gate knows which histories the other keeps cached, so both are slow to rebuild one that could evict
those. The old gate lets the turns that it has promised in one at a time, and the new one leaves room
for that.
"""

import math

from kvgate_policies import tuning
from kvgate_policies.request import Request


class Takeover:
    def __init__(self) -> None:
        self.sought_blocks: dict[Request, int] = {}
        """The histories that the engine has yet to be asked for."""
        self.openings: set[int] = set()
        """The first blocks of those that came early on. Their clients are taken for agents."""
        self.settle_s = 0.0
        """How long the sessions get to come back for their room."""
        self.hands_over_until_s = -math.inf
        """Set as this gate stops."""
        self.shared_s = -math.inf
        """When another's requests last ran on the engine."""
        self._began_s = -math.inf
        """Infinite until the first search, as a standby may wait for days."""
        self._untold_hits = 0.0

    def expect(self, now_s: float) -> None:
        """The engine has had cache hits while this gate sent it nothing."""
        if not (self.sought_blocks or self.is_settling(now_s)):
            self._began_s, self.openings = math.inf, set()

    def seek(self, request: Request, blocks: int, now_s: float) -> None:
        self.sought_blocks[request] = blocks
        self._began_s = min(self._began_s, now_s)
        if request.has_answers and self.is_settling(now_s):
            self.openings.add(request.cost.prompts[0].block_hashes[0])

    def note_probe(self, *, told_hit: bool) -> None:
        """Some engines tell no hit, and some leave out only a hit of zero."""
        self._untold_hits = -math.inf if told_hit else self._untold_hits + 1

    def is_on(self, now_s: float) -> bool:
        """It lasts as long as the old gate may hold a turn."""
        return now_s - self._began_s < tuning.SDK_TIMEOUT_S and self._untold_hits < tuning.TRUSTED_SAMPLES

    def is_imminent(self, now_s: float) -> bool:
        """Another gate is at work, and no session of its has come here yet."""
        is_early = self._began_s == math.inf or self.is_settling(now_s)
        return is_early and not self.openings and now_s - self.shared_s < self.settle_s

    def is_settling(self, now_s: float) -> bool:
        return 0 <= now_s - self._began_s < self.settle_s and self.is_on(now_s)

    def is_overlapping(self, now_s: float) -> bool:
        """The old gate is still at work."""
        return now_s - self.shared_s < self.settle_s and self._began_s <= now_s and self.is_on(now_s)

    def is_handing_over(self, now_s: float) -> bool:
        return now_s - self.shared_s < self.settle_s and now_s < self.hands_over_until_s

    def own_share(self, now_s: float) -> float:
        """How much of the cache the new gate may fill by rebuilding. It grows as the sessions come back."""
        share = (now_s - self._began_s) / self.settle_s if self.is_settling(now_s) else 1.0
        return min(share, tuning.OVERLAP_FILL) if self.is_overlapping(now_s) else share
