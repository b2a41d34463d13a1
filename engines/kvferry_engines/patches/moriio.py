"""Patches for vLLM's MoRIIO connector."""

from kvferry_engines.patches.patch import (
    ALL_FAMILIES,
    SPARSE_MLA_FAMILIES,
    Edit,
    Patch,
    Place,
    Sign,
)

_FOLDER = "distributed/kv_transfer/kv_connector/v1/moriio"
_COMMON = f"{_FOLDER}/moriio_common.py"
_CONNECTOR = f"{_FOLDER}/moriio_connector.py"

_OFFSETS = Place(_CONNECTOR, "MoRIIOConnectorWorker._compute_block_transfer_offsets")
_READ = Place(_CONNECTOR, "MoRIIOConnectorWorker._read_blocks")
_WRITE_PLAN = Place(f"{_FOLDER}/moriio_engine.py", "MoRIIOWriter._prepare_transfer_plan")
_FINISH = Place(_CONNECTOR, "MoRIIOConnectorScheduler.request_finished")

LAYER_OFFSETS = Patch(
    id="moriio-layer-offsets",
    summary="Move each cache with its own row size, not that of the first cache",
    families=SPARSE_MLA_FAMILIES,
    builds=("vllm-0.23.0",),
    connectors=("moriio", "moriio-read"),
    own_fix=(
        Sign(_OFFSETS, " compute_block_transfer_offsets("),
        Sign(Place(_COMMON, "RemoteAllocInfo"), "transfer_offsets: dict"),
    ),
    edits=(
        Edit(
            _OFFSETS,
            "blknum, blksize, hs = self.kv_cache_shape",
            "blknum, blksize, hs = self.kv_caches[layer_name].shape",
        ),
        Edit(
            Place(_CONNECTOR, "MoRIIOConnectorWorker"),
            "def _read_blocks(",
            """
            def _offsets_by_geometry(self, known, layer_name, *blocks_and_peer):
                # Offsets cost a Python loop over the blocks, so caches of one geometry share them.
                cache = self.kv_caches[layer_name]
                geometry = (cache.shape, cache.stride(), cache.element_size())
                if geometry not in known:
                    known[geometry] = self._compute_block_transfer_offsets(
                        layer_name, *blocks_and_peer
                    )
                return known[geometry]

            def _read_blocks(
            """,
        ),
        Edit(
            _READ,
            """
            first_layer = list(self.layer_name_to_local_kv_cache_metadata.keys())[0]
            offs = self._compute_block_transfer_offsets(
                first_layer, local_block_ids, remote_block_ids, remote_moriio_meta
            )
            """,
            "known_offsets = {}",
        ),
        Edit(
            _READ,
            "transfer_status = self.moriio_wrapper.read_remote_data(",
            """
            offs = self._offsets_by_geometry(
                known_offsets, layer_name, local_block_ids, remote_block_ids, remote_moriio_meta
            )
            transfer_status = self.moriio_wrapper.read_remote_data(
            """,
        ),
        Edit(
            _WRITE_PLAN,
            """
            if request_info.transfer_offset is None:
                offsets = self.worker._compute_block_transfer_offsets(
                    task.layer_name,
                    task.local_block_ids,
                    request_info.block_ids,
                    remote_moriio_meta,
                )
                request_info.transfer_offset = offsets
            """,
            """
            if request_info.transfer_offset is None:
                request_info.transfer_offset = {}
            """,
        ),
        Edit(
            _WRITE_PLAN,
            "local_off, remote_off, sizes = request_info.transfer_offset",
            """
            local_off, remote_off, sizes = self.worker._offsets_by_geometry(
                request_info.transfer_offset,
                task.layer_name,
                task.local_block_ids,
                request_info.block_ids,
                remote_moriio_meta,
            )
            """,
        ),
    ),
)

INDEXER_CACHE = Patch(
    id="moriio-indexer-cache",
    summary="Write the indexer caches too, and tell decode only when every cache has gone",
    families=SPARSE_MLA_FAMILIES,
    builds=("vllm-0.23.0",),
    connectors=("moriio",),
    needs=(LAYER_OFFSETS.id,),
    own_fix=(
        Sign(Place(_CONNECTOR, "MoRIIOConnectorWorker.wait_for_save"), "self.kv_caches.items()"),
    ),
    relies_on=(
        # A build that counts fewer caches than it has would tell decode too early.
        Sign(
            Place(_CONNECTOR, "MoRIIOConnectorWorker.register_kv_caches"),
            "self.num_layers = len(self.kv_caches.keys())",
        ),
        Sign(
            Place(_WRITE_PLAN.file, "MoRIIOWriter._finalize_if_complete"),
            "writes_done >= self.worker.num_layers:",
        ),
    ),
    edits=(
        Edit(
            Place(_CONNECTOR, "MoRIIOConnector.wait_for_save"),
            "pass",
            """
            # Indexer caches have no attention hook, so the end of the step offers every cache.
            if self.has_connector_metadata() and self._connector_metadata.reqs_to_save:
                for layer_name, cache in self.connector_worker.kv_caches.items():
                    self.save_kv_layer(layer_name, cache, None)
            """,
        ),
        Edit(
            Place(_CONNECTOR, "MoRIIOConnectorWorker._write_blocks_for_req"),
            "self.schedule_write_blocks(",
            """
            # The writer counts writes: a repeat would end the transfer one cache short.
            sent = vars(meta).setdefault("sent_caches", set())
            if layer_name in sent:
                return
            sent.add(layer_name)
            self.schedule_write_blocks(
            """,
        ),
    ),
)

_GUARDED_IN_WRITE_MODE = ("vllm-0.24.0", "vllm-0.25.1", "vllm-0.26.0")

ABORT_GUARD = Patch(
    id="moriio-abort-guard",
    summary="Keep decode alive when a request that names no peer is cancelled while it waits",
    families=ALL_FAMILIES,
    builds=("vllm-0.23.0", *_GUARDED_IN_WRITE_MODE),
    connectors=("moriio", "moriio-read"),
    spared=tuple((build, "moriio") for build in _GUARDED_IN_WRITE_MODE),
    own_fix=(Sign(_FINISH, "_can_route_read_release("),),
    edits=(
        Edit(
            _FINISH,
            "self._reqs_need_recv[request.request_id] = (request, [])",
            """
            try:
                # The next step makes this same call, where an exception ends the engine.
                MoRIIOConnectorMetadata().add_new_req(request.request_id, [], params)
            except (KeyError, TypeError, ValueError) as error:
                logger.warning(
                    "Request %s was cancelled and its prefill cannot be told (%r); "
                    "prefill frees the blocks at its timeout.",
                    request.request_id,
                    error,
                )
            else:
                self._reqs_need_recv[request.request_id] = (request, [])
            """,
        ),
    ),
)
