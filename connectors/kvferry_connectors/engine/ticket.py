"""The `kv_transfer_params` that prefill returns and decode is given."""

import array
import hashlib
from typing import Annotated, Any

import msgspec
from vllm.v1.request import Request

from kvferry_connectors import side_channel
from kvferry_connectors.layout import Table
from kvferry_connectors.seal import Seal

NULL_BLOCK = 0


class Ticket(msgspec.Struct, kw_only=True):
    """The `remote_` fields are those of vLLM's NIXL pull protocol, which routers know."""

    do_remote_prefill: bool = True
    do_remote_decode: bool = False
    remote_engine_id: str
    remote_request_id: str
    remote_host: Annotated[str, msgspec.Meta(pattern=r"^[\w.:%-]{1,253}\Z")]
    remote_port: Annotated[int, msgspec.Meta(gt=0, lt=65536)]
    remote_num_tokens: Annotated[int, msgspec.Meta(gt=0)]
    remote_block_ids: list[list[Annotated[int, msgspec.Meta(gt=0, lt=2**31)]]]
    tp_size: int
    kvferry_incarnation: str
    kvferry_prompt: str
    kvferry_first_blocks: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    kvferry_seal_offset: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    kvferry_seal_salt: Annotated[int, msgspec.Meta(gt=0, lt=2**31)]

    @property
    def address(self) -> str:
        return side_channel.address(self.remote_host, self.remote_port)

    @property
    def seal(self) -> Seal:
        tables = list(map(Table, self.kvferry_first_blocks, self.remote_block_ids))
        return Seal(
            self.remote_num_tokens, tables, self.kvferry_seal_offset, self.kvferry_seal_salt
        )


def parse(params: dict[str, Any]) -> Ticket:
    return msgspec.convert(params, Ticket)


def prompt_digest(request: Request, num_tokens: int) -> str:
    """Names all that the rows of these tokens were computed from."""
    digest = hashlib.sha256(array.array("i", (request.prompt_token_ids or [])[:num_tokens]))
    media = [feature.identifier for feature in request.mm_features or ()]
    digest.update(repr((request.lora_request and request.lora_request.lora_name, media)).encode())
    return digest.hexdigest()[:32]


def live_table(block_ids: list[int], first: int = 0) -> Table:
    """The blocks from `first` on that follow the last one which a window has given up."""
    if NULL_BLOCK in block_ids:
        first = max(first, len(block_ids) - block_ids[::-1].index(NULL_BLOCK))
    return Table(first, block_ids[first:])
