"""The scheduler's half. vLLM's NIXL scheduler decides token counts and paces the heartbeats."""

import logging
import secrets
from collections import OrderedDict
from typing import Any

import msgspec
import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_scheduler import (
    NixlBaseConnectorScheduler,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.utils import kv_lease_extension
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvferry_connectors import side_channel
from kvferry_connectors.engine import ticket
from kvferry_connectors.engine.metrics import Stats
from kvferry_connectors.engine.step import Handshake, Step
from kvferry_connectors.engine.ticket import Ticket, live_table, prompt_digest
from kvferry_connectors.layout import Table
from kvferry_connectors.leases import Leases
from kvferry_connectors.loader import Order
from kvferry_connectors.messages import Question, RankInfo, Release, Renew
from kvferry_connectors.plan import Want
from kvferry_connectors.seal import SEAL_AREA_BYTES, Seal, spans
from kvferry_connectors.space import Space

logger = logging.getLogger("vllm.kvferry")
MAX_CLIENTS = 256
BlockIds = tuple[list[int], ...]


class Scheduler(NixlBaseConnectorScheduler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.stats = Stats()

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        return 0, False

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        """Only decode has anything to do."""

    def _prefill_backoff(self) -> int:
        """With a sliding window, prefill leaves the prompt's last token to decode.

        Decode computes that token anyway. Had prefill done so too, then whenever the window had
        just left a block, vLLM 0.36.0 would free a row that the token attends to, on both sides.
        """
        return max(int(super()._prefill_backoff()), int(any(self.blocks_per_sw)))

    def _tables(self, block_ids: BlockIds, num_tokens: int) -> list[Table]:
        """For each group, the blocks that a request needs in order to go on after these tokens."""
        managers = self._kv_cache_manager.coordinator.single_type_managers
        tables = []
        for index in self.kv_cache_config.transfer_group_ids:
            size, skipped = managers[index].block_size, managers[index].get_num_skipped_tokens
            ids = block_ids[index][: -(-num_tokens // size)]
            tables.append(live_table(ids, skipped(num_tokens) // size))
        return tables


class PrefillScheduler(Scheduler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._leases: Leases | None = None
        self._seal_area = Space(0, SEAL_AREA_BYTES)
        self._prefilling: dict[str, Request] = {}
        self._seals: dict[str, Seal] = {}

    def set_xfer_handshake_metadata(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        ranks = [
            msgspec.msgpack.decode(metadata[rank].rank_info, type=RankInfo)
            for rank in sorted(metadata)
        ]
        renewal_s = max(kv_lease_extension(self._kv_lease_duration), 1)
        self._leases = Leases(self.side_channel_host, self.side_channel_port, ranks, renewal_s)

    def on_new_request(self, request: Request) -> None:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            self._truncate_request_for_prefill(request)
            self._prefilling[request.request_id] = request

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        assert self._leases is not None
        step = Step()
        released, expired = self._leases.take_ended()
        for request_id in released + expired:
            step.ended_leases[request_id] = self._seals[request_id]
            self._drop_seal(request_id)
            self.stats.add("leases", -1)
        if expired:
            logger.warning("No decode engine fetched %s before the lease ran out", expired)
            self.stats.add("expired_leases", len(expired))
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            request = self._prefilling.get(request_id)
            if request and 0 < request.num_prompt_tokens - request.num_computed_tokens <= count:
                self._drop_seal(request_id)  # It may be here again after a preemption.
                if seal := self._new_seal(request):
                    self._seals[request_id] = seal
                    step.seals.append(seal)
        return step

    def request_finished(
        self, request: Request, block_ids: BlockIds
    ) -> tuple[bool, dict[str, Any] | None]:
        assert self._leases is not None
        self._prefilling.pop(request.request_id, None)
        seal = self._seals.get(request.request_id)
        done = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        # A window has moved on if the request was let generate more than one token.
        if not (seal and request.status in done and self._holds(block_ids, seal)):
            self._drop_seal(request.request_id)
            return False, None
        self._leases.grant(request.request_id, self._kv_lease_duration)
        self.stats.add("leases", 1)
        params = Ticket(
            remote_engine_id=self.engine_id,
            remote_request_id=request.request_id,
            remote_host=self.side_channel_host,
            remote_port=self.side_channel_port,
            remote_num_tokens=seal.num_tokens,
            remote_block_ids=[table.ids for table in seal.tables],
            tp_size=self.transfer_tp_size,
            kvferry_incarnation=self._leases.incarnation,
            kvferry_prompt=prompt_digest(request, seal.num_tokens),
            kvferry_first_blocks=[table.first for table in seal.tables],
            kvferry_seal_offset=seal.offset,
            kvferry_seal_salt=seal.salt,
        )
        return True, msgspec.to_builtins(params)

    def shutdown(self) -> None:
        if self._leases is not None:
            self._leases.server.close()

    def _holds(self, block_ids: BlockIds, seal: Seal) -> bool:
        return self._tables(block_ids, seal.num_tokens) == seal.tables

    def _new_seal(self, request: Request) -> Seal | None:
        assert self._leases is not None
        num_tokens = request.num_prompt_tokens
        tables = self._tables(self._kv_cache_manager.get_block_ids(request.request_id), num_tokens)
        unplaced = Seal(num_tokens, tables, offset=0, salt=secrets.randbelow(2**31 - 1) + 1)
        size = max(spans(rank.layout, unplaced)[-1].end for rank in self._leases.ranks)
        if (offset := self._seal_area.take(size)) is None:
            logger.warning("Too many tokens await a decode engine to keep %s", request.request_id)
            return None
        return msgspec.structs.replace(unplaced, offset=offset)

    def _drop_seal(self, request_id: str) -> None:
        if seal := self._seals.pop(request_id, None):
            self._seal_area.free(seal.offset)


class DecodeScheduler(Scheduler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._step = Step()
        self._tickets: dict[str, Ticket] = {}
        self._faults: dict[str, str] = {}
        self._start_tokens: dict[str, int] = {}  # Of the requests whose load has not begun.
        self._clients: OrderedDict[str, side_channel.Client] = OrderedDict()
        groups = enumerate(self.kv_cache_config.transfer_groups)
        self._uncached_groups = tuple(i for i, group in groups if not group.prefix_cacheable)

    def on_new_request(self, request: Request) -> None:
        params, request_id = request.kv_transfer_params or {}, request.request_id
        if not params.get("do_remote_prefill"):
            return
        self._start_tokens[request_id] = 0
        try:
            self._tickets[request_id] = given = ticket.parse(params)
        except msgspec.ValidationError as error:
            self._faults[request_id] = f"kv_transfer_params are not from kvferry's prefill: {error}"
            return
        params["do_remote_decode"] = False
        super().on_new_request(request)
        if prompt_digest(request, given.remote_num_tokens) != given.kvferry_prompt:
            self._faults[request_id] = "prefill was given another prompt"

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        if request.request_id not in self._start_tokens:
            return 0, False
        self._start_tokens[request.request_id] = num_computed_tokens
        # A faulty request gets a load too, which fails, so that vLLM's failure policy applies.
        faulty = request.request_id in self._faults
        end = request.num_prompt_tokens if faulty else self._get_remote_prefill_token_count(request)
        return max(end - num_computed_tokens, 0), end > num_computed_tokens

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        request_id = request.request_id
        if (start := self._start_tokens.pop(request_id, None)) is None:
            return
        request.kv_transfer_params["do_remote_prefill"] = False  # vLLM's scheduler reads this.
        if not num_external_tokens:
            self._release(request_id)
        elif request_id in self._faults:
            self._step.rejected[request_id] = self._faults[request_id]
        else:
            given, end = self._tickets[request_id], start + num_external_tokens
            want = Want(
                start, end, self._tables(blocks.get_block_ids(), end), self._uncached_groups
            )
            order = Order(request_id, given.address, given.kvferry_incarnation, given.seal, want)
            self._step.orders.append(order)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        for peer in super().build_connector_meta(scheduler_output).heartbeat_by_engine.values():
            self._tell(side_channel.address(peer.host, peer.port), Renew(0, list(peer.req_ids)))
        step, self._step = self._step, Step()
        # Under DP an idle rank is awaited by the others, in every step.
        alone = self.vllm_config.parallel_config.data_parallel_size == 1
        step.idle = alone and not scheduler_output.total_num_scheduled_tokens
        return step

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for request_id in connector_output.finished_recving or ():
            self._release(request_id)

    def request_finished(self, request: Request, block_ids: BlockIds) -> tuple[bool, None]:
        if self._start_tokens.pop(request.request_id, None) is not None:
            self._release(request.request_id)
        elif request.request_id in self._tickets:  # Released once every rank has stopped reading.
            self._step.cancelled.append(request.request_id)
        return False, None

    def shutdown(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    def _release(self, request_id: str) -> None:
        self._stop_heartbeat(request_id)
        self._faults.pop(request_id, None)
        if given := self._tickets.pop(request_id, None):
            self._tell(given.address, Release(0, given.remote_request_id))

    def _tell(self, address: str, message: Question) -> None:
        """If the message is lost, the lease runs out by itself."""
        if address not in self._clients:
            try:
                self._clients[address] = side_channel.Client(address, queue_until_connected=True)
            except zmq.ZMQError:
                return
        self._clients.move_to_end(address)
        self._clients[address].send(message)
        if len(self._clients) > MAX_CLIENTS:
            self._clients.popitem(last=False)[1].close()
