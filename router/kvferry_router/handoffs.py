"""The handoff protocols. Each builds the `kv_transfer_params` of the two legs of one attempt."""

from typing import ClassVar

from msgspec import UNSET

from kvferry_router.apis import Json
from kvferry_router.call import new_id
from kvferry_router.core.fleet import Rank
from kvferry_router.record import Connector, EngineRecord

# MoRIIO and Mooncake keep the cache only if the one token ends the request by length.
_END_BY_LENGTH: Json = {"min_tokens": 1, "ignore_eos": True, "stop_token_ids": UNSET}
_MORIIO_ADDRESS_IN_PARAMS_SINCE = (0, 36)


class Pull:
    """NIXL pull, and kvferry's connector. P answers with a ticket, which D gets unchanged."""

    lease_s: ClassVar[float] = 30.0
    # D renews the lease while the request waits there, and refuses to read after it has ended.
    guards_lease: ClassVar[bool] = True
    is_concurrent: ClassVar[bool] = False
    # D ends the lease of a request that it refuses.
    frees_on_refusal: ClassVar[bool] = True
    prefill_changes: ClassVar[Json] = {}
    alarms: ClassVar[tuple[bytes, ...]] = ()

    def __init__(self, prefill: Rank, decode: Rank, request_id: str) -> None:
        self.request_id = request_id

    @staticmethod
    def missing_from(record: EngineRecord) -> str | None:
        """What the protocol needs to know of an engine, and the record does not say."""
        return None

    def prefill_params(self) -> Json:
        return {"do_remote_decode": True}

    def decode_params(self, ticket: Json) -> Json:
        return ticket


class Push(Pull):
    """NIXL push.

    The legs could run together, but P writes only once its prefill is over. Running them in turn
    gives D the true id of P's request, without which it can neither renew nor end the lease.
    """

    frees_on_refusal = False

    def __init__(self, prefill: Rank, decode: Rank, request_id: str) -> None:
        self.request_id = request_id
        self.transfer_id = f"tx-{new_id()}"

    def prefill_params(self) -> Json:
        return {"do_remote_decode": True, "transfer_id": self.transfer_id}

    def decode_params(self, ticket: Json) -> Json:
        return ticket | {"transfer_id": self.transfer_id}


class AscendMooncake(Pull):
    """vllm-ascend's MooncakeConnectorV1 and MooncakeHybridConnector."""

    lease_s = 480.0
    guards_lease = False
    prefill_changes = _END_BY_LENGTH
    # Its recompute scheduler hands a preempted request back with this `stop_reason`.
    alarms = (b'"recomputed"',)

    def prefill_params(self) -> Json:
        return {"do_remote_decode": True, "do_remote_prefill": False}


class MoriioRead(Pull):
    lease_s = 60.0
    guards_lease = False
    prefill_changes = _END_BY_LENGTH

    def __init__(self, prefill: Rank, decode: Rank, request_id: str) -> None:
        self.prefill, self.decode = prefill, decode
        self.transfer_id = f"tx-{new_id()}"
        self.request_id = request_id
        records = prefill.engine.record, decode.engine.record
        if any(map(_reads_address_from_id, records)):
            first, second = map(_zmq_address, records)
            self.request_id = f"___prefill_addr_{first}___decode_addr_{second}_{new_id()}"

    @staticmethod
    def missing_from(record: EngineRecord) -> str | None:
        return MoriioWrite.missing_from(record) if _reads_address_from_id(record) else None

    def prefill_params(self) -> Json:
        return self._about(self.decode) | {"do_remote_decode": True, "do_remote_prefill": False}

    def decode_params(self, ticket: Json) -> Json:
        flags = {"do_remote_decode": False, "do_remote_prefill": True}
        if ticket:  # P knows its own shape better than a record does.
            shape = {"remote_tp_size": ticket.get("tp_size", self.prefill.engine.record.tp)}
            return self._about(self.prefill) | flags | shape | ticket
        return self._about(self.prefill) | flags

    def _about(self, peer: Rank) -> Json:
        record = peer.engine.record
        params: Json = {
            "transfer_id": self.transfer_id,
            "remote_engine_id": None,
            "remote_block_ids": None,
            "remote_tp_size": record.tp,
            "remote_dp_size": record.ranks.total,
            "remote_dp_size_local": record.ranks.count,
            "remote_dp_rank": peer.index,
            # Without it, only some of D's ranks tell P where to write.
            "is_request_leader": True,
        }
        if channel := record.side_channel:
            params["remote_host"] = channel.host
            params["remote_handshake_port"] = channel.port
            params["remote_notify_port"] = channel.notify_port
            if channel.hosts:
                params["remote_hosts"] = channel.hosts
                params["remote_dp_size_local"] = max(record.ranks.total // len(channel.hosts), 1)
        return params


class MoriioWrite(MoriioRead):
    """P writes layer by layer into blocks that D has set aside, so both legs run at once."""

    guards_lease = True
    is_concurrent = True

    @staticmethod
    def missing_from(record: EngineRecord) -> str | None:
        if record.side_channel and record.side_channel.notify_port:
            return None
        return "its handshake and notify ports are unknown; it has not registered them"


def _reads_address_from_id(record: EngineRecord) -> bool:
    return record.dialect.release < _MORIIO_ADDRESS_IN_PARAMS_SINCE


def _zmq_address(record: EngineRecord) -> str:
    if channel := record.side_channel:
        return f"host:{channel.host},handshake:{channel.port},notify:{channel.notify_port}"
    return ""


PROTOCOLS: dict[Connector, type[Pull]] = {
    "kvferry": Pull,
    "nixl": Pull,
    "nixl-push": Push,
    "moriio": MoriioWrite,
    "moriio-read": MoriioRead,
    "mooncake": AscendMooncake,
}
