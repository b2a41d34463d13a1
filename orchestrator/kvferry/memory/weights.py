"""The weights on one device."""

from kvferry.setup.types import Pool, ServedModel


def bytes_per_device(model: ServedModel, pool: Pool) -> float | None:
    """A lower bound: routed experts spread over the whole replica, and the rest over one rank."""
    if model.weights_gb is None:
        return None
    total = model.weights_gb * 1e9
    if model.entry and pool.flags.section("engram-config").get("cpu_offload"):
        total -= model.entry.engram_gb * 1e9
    main, draft = _expert_bytes(model, total)
    experts = main + draft * (pool.drafter is not None)
    rest = max(total - main - draft, 0)
    return (experts / pool.dp + rest) / pool.tp / pool.pp


def _expert_bytes(model: ServedModel, total: float) -> tuple[float, float]:
    """Of the main layers, and of the draft's."""
    if not (model.entry and model.entry.expert_bits):
        return (0 if model.is_dense else total), 0  # Not knowing, assume what takes least room.
    weights = 3 * model.count("hidden_size") * model.count("moe_intermediate_size")
    expert, count = weights * model.entry.expert_bits / 8, model.count("n_routed_experts")
    num_layers = model.count("num_hidden_layers") - model.count("first_k_dense_replace")
    draft_count = model.count("dspark_n_routed_experts") or count
    draft = model.count("num_nextn_predict_layers") * draft_count * expert
    return min(num_layers * count * expert, total - draft), draft
