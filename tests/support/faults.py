"""A vLLM worker extension that damages, stalls and inspects kvferry's transfers from inside."""

import hashlib
import json

FLAGS = ("--worker-extension-cls=tests.support.faults.Faults",)
ENV = {"VLLM_SERVER_DEV_MODE": "1"}  # For /collective_rpc.


def call(engine, method, **arguments):
    """The results of a method of `Faults` on each of the engine's ranks."""
    body = {"method": "run_fault", "args": [method, json.dumps(arguments)]}
    response = engine.http.post("/collective_rpc", json=body)
    assert response.is_success, engine.log_tail()
    return [json.loads(result) for result in response.json()["results"]]


def _ours():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group().connector_worker


class Faults:
    def run_fault(self, method, arguments):
        return json.dumps(getattr(self, method)(**json.loads(arguments)))

    def flip_cached_byte(self, kind, block):
        rank = _ours().rank
        cache = next(b for b in rank.layout.bundles if b.kind == kind).caches[-1]
        rank.memory.cache[cache.offset + block * cache.block_stride + 5] ^= 1

    def flip_arriving_byte(self):
        """In the next piece, between its arrival and its check."""
        loader = _ours().loader

        def land(load, piece, room):
            del loader._land
            if piece.runs is None:
                loader.memory.arena[room.packed[0]] ^= 128
            else:
                loader.memory.cache[int(piece.runs[0, 1])] ^= 128
            return loader._land(load, piece, room)

        loader._land = land

    def stall_after(self, pieces):
        """Let this many pieces through, and hold the others just before they are fetched."""
        loader, self.stalled_pieces = _ours().loader, 0
        passes = iter(range(pieces))

        def fetch(*arguments):
            if next(passes, None) is None:
                self.stalled_pieces += 1
                while "_fetch" in vars(loader):
                    yield
            yield from type(loader)._fetch(loader, *arguments)

        loader._fetch = fetch

    def num_stalled(self):
        return self.stalled_pieces

    def resume(self):
        del _ours().loader._fetch

    def staging_in_use(self):
        return (_ours().source or _ours().loader).staging.used_bytes

    def scramble_after_each_step(self):
        """Moves every page's rows along the hidden dimension, so that a reader gets nonsense."""
        execute = self.model_runner.execute_model

        def scrambled(*arguments, **options):
            output = execute(*arguments, **options)
            for layer in self.compilation_config.static_forward_context.values():
                layer.kv_cache.copy_(layer.kv_cache.roll(1, -1))
            return output

        self.model_runner.execute_model = scrambled

    def enliven_weights(self):
        """vLLM's dummy weights are so small that attention leaves no trace in the output."""
        for name, weight in self.get_model().named_parameters():
            if "norm" in name and name.endswith("weight"):
                weight.data.fill_(1)
            elif weight.dim() > 1 and float(weight.data.abs().max()) < 0.002:  # Some are views.
                weight.data.mul_(64)

    def page_digests(self, block_ids):
        """For each layer, a digest of these blocks of vLLM's own tensor, and its non-zero bytes."""
        import torch

        runner, digests = self.model_runner, {}
        for group, ids in zip(runner.kv_cache_config.transfer_groups, block_ids, strict=True):
            for name in group.layer_names:
                cache = self.compilation_config.static_forward_context[name].kv_cache
                assert len(cache) == runner.kv_cache_config.num_blocks
                pages = cache.view(torch.uint8)[ids].cpu().numpy()
                digests[name] = hashlib.sha256(pages.tobytes()).hexdigest(), int((pages > 0).sum())
        return digests

    def digest_next_load(self):
        """Take `page_digests` of the next load as it is reported, before decode writes to it."""
        loader = _ours().loader

        def finished(wait_s):
            loads = type(loader).finished(loader, wait_s)
            if loads:
                del loader.finished
                self.loaded = self.page_digests([t.ids for t in loads[0].order.want.tables])
            return loads

        loader.finished = finished

    def loaded_digests(self):
        return self.loaded
