"""Tells a burst, whose late requests should still be served, from a load that will not pass."""

# Shares of recent work that could not be placed in time. Goodput allows one request in ten.
_ENTER_SHARE, _LEAVE_SHARE = 0.2, 0.1
_MAX_WEIGHT = 4.0


class Overload:
    def __init__(self) -> None:
        self.is_on = False
        self.window = 64
        self._share = self._noted_s = 0.0

    def note(self, is_missed: bool, relative_cost: float, now_s: float) -> None:
        weight = min((1 + relative_cost) / 2, _MAX_WEIGHT)
        self._share += (is_missed - self._share) * weight / self.window
        self._noted_s = now_s
        self.is_on = self._share > (_LEAVE_SHARE if self.is_on else _ENTER_SHARE)

    def forget_if_quiet(self, quiet_s: float, now_s: float) -> None:
        if now_s - self._noted_s > quiet_s:
            self._share, self.is_on = 0.0, False
