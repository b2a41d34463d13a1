"""Whether an engine or a pair is trusted with requests.

A failed request is only a suspicion, since the request may be at fault. It becomes a strike when
the same request succeeds elsewhere, or when a trial request of the router's own fails too.
"""

from dataclasses import dataclass

MAX_STRIKES = 3
_TRIAL_GAP_S = 0.25
_MIN_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 15.0


@dataclass(eq=False, slots=True)
class Breaker:
    is_open: bool = False
    reason: str = ""
    strikes: int = 0
    num_failed_trials: int = 0
    trial_at_s: float | None = None
    _backoff_s: float = _MIN_BACKOFF_S

    def is_due(self, now_s: float) -> bool:
        return self.trial_at_s is not None and self.trial_at_s <= now_s

    def distrust(self, now_s: float, reason: str) -> None:
        """Forgets the past: no requests until a trial passes."""
        self.is_open, self.reason, self.trial_at_s = True, reason, now_s
        self.num_failed_trials, self._backoff_s = 0, _MIN_BACKOFF_S

    def suspect(self, now_s: float) -> None:
        if self.trial_at_s is None:
            self.trial_at_s = now_s + _TRIAL_GAP_S

    def strike(self, now_s: float, reason: str) -> None:
        self.strikes += 1
        if self.strikes >= MAX_STRIKES and not self.is_open:
            self.is_open = True
            self._back_off(now_s, reason)

    def served(self) -> None:
        if self.strikes and not self.is_open:
            self.strikes, self._backoff_s = 0, _MIN_BACKOFF_S

    def pass_trial(self) -> None:
        # Strikes from requests stand: a short trial says little about long prompts.
        if self.is_open or self.num_failed_trials:
            self.strikes = 0
        self.is_open, self.reason, self.trial_at_s, self.num_failed_trials = False, "", None, 0

    def fail_trial(self, now_s: float, reason: str) -> None:
        self.num_failed_trials += 1
        if self.is_open:
            self._back_off(now_s, reason)
        else:
            self.trial_at_s = now_s + _TRIAL_GAP_S
            self.strike(now_s, reason)

    def void_trial(self, now_s: float, reason: str) -> None:
        """The trial failed through another party's fault."""
        if self.is_open:
            self.fail_trial(now_s, reason)
        else:
            self.trial_at_s = None

    def _back_off(self, now_s: float, reason: str) -> None:
        self.reason, self.trial_at_s = reason, now_s + self._backoff_s
        self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)
