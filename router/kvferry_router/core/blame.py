"""Whose failure it is, and whether to try again."""

from dataclasses import dataclass

from kvferry_router.core.fleet import Engine, Fleet
from kvferry_router.core.placement import Party, Route
from kvferry_router.errors import Cause, LegError


@dataclass(frozen=True)
class Policy:
    status: int = 502
    is_retried: bool = True
    # The engine did no work, so the attempt does not count.
    is_free: bool = False
    is_avoided: bool = True
    # The same engines would only do the same again.
    needs_other_route: bool = False
    is_suspicious: bool = False
    # Before the first token of a handoff, this points at the transfer.
    is_pairs: bool = False


POLICIES = {
    Cause.STALE_CONNECTION: Policy(is_free=True, is_avoided=False),
    Cause.TOKEN_IDS_IGNORED: Policy(is_free=True, is_avoided=False),
    Cause.UNREACHABLE: Policy(status=503, is_free=True),
    Cause.CONNECTION_LOST: Policy(is_suspicious=True),
    Cause.ABORTED: Policy(status=503, is_suspicious=True),
    Cause.ENGINE_ERROR: Policy(is_suspicious=True, is_pairs=True),
    Cause.TIMEOUT: Policy(status=504, needs_other_route=True, is_suspicious=True, is_pairs=True),
    Cause.BUSY: Policy(status=503, needs_other_route=True),
    Cause.HANDOFF_EXPIRED: Policy(status=504),
    Cause.QUARANTINED: Policy(status=503, is_free=True, is_avoided=False),
    Cause.OUT_OF_SOCKETS: Policy(status=503, is_retried=False, is_avoided=False),
    Cause.SHUTDOWN: Policy(status=503, is_retried=False, is_avoided=False),
}


def blame(
    fleet: Fleet, route: Route, engine: Engine, in_handoff: bool, error: LegError, now_s: float
) -> Party:
    """The party behind a failed leg on `engine`. It is put down, suspected, or left alone."""
    policy = POLICIES[error.cause]
    party: Party = engine
    if route.pair and route.prefill and in_handoff and policy.is_pairs:
        party = route.pair
        party.prefill, party.decode = route.prefill, route.decode
    if error.cause is Cause.UNREACHABLE:
        engine.go_down(now_s, str(error))
        fleet.refresh()
    elif policy.is_suspicious:
        party.breaker.suspect(now_s)
    return party


def acquit(fleet: Fleet, route: Route, failures: dict[Party, LegError], now_s: float) -> None:
    """`route` served a request, so the request was not the cause of its earlier failures."""
    parties = route.parties
    for party in parties:
        party.breaker.served()
    for party, error in failures.items():
        if POLICIES[error.cause].is_pairs and party not in parties:
            was_open = party.breaker.is_open
            party.breaker.strike(now_s, str(error))
            if party.breaker.is_open != was_open:
                fleet.refresh()
