"""Sets one rank up to serve or to load caches. Knows nothing of vLLM."""

import torch

from kvferry_connectors.kernels import Memory
from kvferry_connectors.layout import Layout
from kvferry_connectors.loader import Loader
from kvferry_connectors.messages import RankInfo
from kvferry_connectors.peers import Peers
from kvferry_connectors.seal import SEAL_AREA_BYTES
from kvferry_connectors.settings import Settings
from kvferry_connectors.source import Source
from kvferry_connectors.transport import Transport


class Rank:
    def __init__(
        self, layout: Layout, cache: torch.Tensor, settings: Settings, host: str, serves: bool
    ) -> None:
        self.layout, self.settings, self.host = layout, settings, host
        self.memory = Memory(cache, (settings.staging_mib << 20) + serves * SEAL_AREA_BYTES)
        self.memory.warm_up(min(layout.bundles, key=lambda bundle: bundle.row_bytes))
        regions = [cache, self.memory.arena]
        self.transport: Transport
        if settings.transport == "mori":  # An image has one of the two packages.
            from kvferry_connectors.transport.mori import MoriTransport

            self.transport = MoriTransport(regions, settings.mori_backend, host)
        else:
            from kvferry_connectors.transport.nixl import NixlTransport

            self.transport = NixlTransport(regions, settings.nixl_backend, serves)

    def serve(self) -> tuple[Source, RankInfo]:
        source = Source(self.layout, self.memory, self.host)
        return source, RankInfo(
            layout=self.layout,
            transport=self.settings.transport,
            endpoint=self.transport.endpoint(),
            gather_address=source.server.address,
            staging_bytes=source.staging.num_bytes,
        )

    def load(self, spread: int, zero_tails: bool) -> Loader:
        peers = Peers(self.layout, self.transport, self.settings.transport, spread)
        return Loader(self.layout, self.memory, peers, zero_tails)
