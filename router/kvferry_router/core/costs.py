"""What work costs in seconds, learned from replies."""

from collections.abc import Sequence
from operator import mul

# A coefficient that is off by its whole spread weighs as much as one sample that is off by 5%.
_PRIOR_WEIGHT = 0.0025
_HALF_LIFE_SAMPLES = 300
_MAX_PENDING = 96
_MAX_SURPRISE = 4.0
_SWEEPS = 24
_TRAINED_SAMPLES = 8


class Fit:
    """Least squares on relative errors, with no coefficient below zero and a fading memory.

    The prior gives only proportions: it is scaled to the samples, so no speed is assumed.
    """

    def __init__(self, prior: Sequence[float], spreads: Sequence[float] = ()) -> None:
        self.coefficients = list(prior)
        self.num_samples = 0
        # The mean relative error of a prediction.
        self.error = 0.1
        self._prior, self._spreads = prior, spreads or prior
        self._scale = 1.0
        self._pending: list[list[float]] = []
        self._moments = [[0.0] * (len(prior) + 1) for _ in prior]

    @property
    def is_trained(self) -> bool:
        return self.num_samples >= _TRAINED_SAMPLES

    def start_from(self, prior: Sequence[float], spreads: Sequence[float]) -> None:
        """Takes a better prior, unless it has samples already."""
        if not self.num_samples:
            self.coefficients, self._prior, self._spreads = list(prior), prior, spreads

    @property
    def spreads(self) -> list[float]:
        return [spread * self._scale for spread in self._spreads]

    def predict(self, features: Sequence[float]) -> float:
        return float(sum(map(mul, self.coefficients, features)))

    def add(self, features: Sequence[float], observed: float) -> bool:
        """Returns whether the coefficients have changed."""
        if observed <= 0 and not self.num_samples:
            return False
        if not self.num_samples:
            self._scale = observed / self.predict(features)
            self.coefficients = [value * self._scale for value in self._prior]
        self.num_samples += 1
        self._pending.append([*features, observed])
        if len(self._pending) < min(self.num_samples // 16, _MAX_PENDING):
            return False
        self._absorb()
        self._solve()
        return True

    def _absorb(self) -> None:
        rows, self._pending, scales = self._pending, [], []
        for row in rows:
            prior = sum(map(mul, self._prior, row))
            predicted = max(sum(map(mul, self.coefficients, row)), prior * self._scale / 20)
            if self.is_trained:
                row[-1] = min(row[-1], _MAX_SURPRISE * predicted)
            else:
                predicted = max(predicted, row[-1] / 2)
            rate = max(1 / self.num_samples, 0.03)
            self._scale += rate * (row[-1] / prior - self._scale)
            self.error += 0.05 * (min(abs(row[-1] / predicted - 1), 1) - self.error)
            scales.append(predicted**-2)
        kept = 0.5 ** (len(rows) / _HALF_LIFE_SAMPLES)
        columns = list(zip(*rows, strict=True))
        for index, moments in enumerate(self._moments):
            weighted = list(map(mul, columns[index], scales))
            for other, column in enumerate(columns):
                moments[other] = kept * moments[other] + sum(map(mul, weighted, column))

    def _solve(self) -> None:
        """Coordinate descent, from the last solution."""
        values = self.coefficients
        pulls = [_PRIOR_WEIGHT / spread**2 for spread in self.spreads]
        for _ in range(_SWEEPS):
            for index, moments in enumerate(self._moments):
                slope = moments[-1] - sum(map(mul, moments, values))
                slope += pulls[index] * (self._prior[index] * self._scale - values[index])
                values[index] = max(values[index] + slope / (moments[index] + pulls[index]), 0.0)


class Mean:
    """A moving average, which forgets its first guess at the first sample."""

    __slots__ = ("_count", "value")

    def __init__(self, guess: float) -> None:
        self.value, self._count = guess, 0

    def add(self, value: float) -> None:
        if self._count < 64:
            self._count += 1
        self.value += (value - self.value) / self._count


def attended(num_tokens: float, num_cached: float) -> float:
    """Each uncached token, times the tokens before it."""
    return (num_tokens - num_cached) * (num_tokens + num_cached) / 2


class PrefillCosts:
    """A batch takes `batch_s`, `request_s` for each prompt after the first, and its tokens' work.

    `latency_s` is the way to the engine and back, which the batch before can hide. An engine that
    takes prompts one by one shows it by a `request_s` as large as `batch_s`.
    """

    def __init__(self) -> None:
        self.fit = Fit([0.03, 0.1, 0.002, 1e-4, 1e-10], [0.1, 0.1, 0.1, 2e-4, 4e-10])
        self._read()

    def work_s(self, num_tokens: float, num_cached: float) -> float:
        per_token_s = self.token_s + self.attention_s * (num_tokens + num_cached) / 2
        return (num_tokens - num_cached) * per_token_s

    def add(self, features: Sequence[float], observed_s: float) -> bool:
        if has_changed := self.fit.add(features, observed_s):
            self._read()
        return has_changed

    def _read(self) -> None:
        self.latency_s, self.batch_s, self.request_s, self.token_s, self.attention_s = (
            self.fit.coefficients
        )
