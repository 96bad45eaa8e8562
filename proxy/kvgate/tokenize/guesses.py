"""Tokens for what cannot be counted: a careful first guess, corrected by the engine's usage."""

from collections import deque
from collections.abc import Callable, Sequence

from kvgate.routes.parsed import Guess
from kvgate.tokenize.images import ImageTokens

_FIRST_TOKENS_PER_UNIT = {
    # For each item.
    "image": 2048.0,
    "audio": 1500.0,
    "video": 8192.0,
    # For each token that the processor's settings give. A server's flags may change those settings.
    "sized image": 1.0,
    # For each second, as in Whisper, whose encoder makes more of it than most.
    "speech": 50.0,
    # For a stored conversation that this gate did not see.
    "history": 4096.0,
    # For each byte. Embeddings are base64 of rows that are rarely under 1,024 values of two bytes.
    "embeds": 0.75 / 2048,
    "items": 1.0,
    "pair": 1.0,
}
_SAMPLES = 32
# High, as a guess that is too low overfills the pool, and one too high only wastes a little of it.
_QUANTILE = 0.9


class Guesser:
    """For one model. A guess rises at once, and falls after about ten smaller samples."""

    def __init__(self, image_tokens: Callable[[], ImageTokens | None] = lambda: None) -> None:
        """`image_tokens` gives None until the processor's settings have been loaded."""
        self._image_tokens = image_tokens
        self._rates = dict(_FIRST_TOKENS_PER_UNIT)
        self._samples = {kind: deque([rate], _SAMPLES) for kind, rate in self._rates.items()}

    def tokens(self, guesses: Sequence[Guess]) -> float:
        return sum(self._rates[kind] * units for kind, units, _ in map(self._sized, guesses))

    def correct(self, guesses: Sequence[Guess], true_tokens: int) -> None:
        guessed = self.tokens(guesses)
        if guessed <= 0 or true_tokens <= 0:
            return
        # Usage gives one total, so each kind takes the same share of the error.
        for kind in {self._sized(guess).kind for guess in guesses}:
            samples = self._samples[kind]
            samples.append(self._rates[kind] * true_tokens / guessed)
            self._rates[kind] = max(samples[-1], sorted(samples)[int(_QUANTILE * len(samples))])

    def _sized(self, guess: Guess) -> Guess:
        if guess.pixels and (image_tokens := self._image_tokens()):
            return Guess("sized image", image_tokens(*guess.pixels))
        return guess
