"""The timing of a model on a device, from published measurements. docs/sim.md has the fit."""

import re
from dataclasses import dataclass

from kvferry_engines.sim.timing import Timing

_PREFILL = ("prefill_token_s", "attention_s", "expert_token_s")
_DECODE = ("decode_step_s", "decode_sequence_s", "context_token_s")
# Tokens accepted in a step, by the number of drafts. A speculative step costs 1.3 plain ones.
_ACCEPTED = {"glm": (1, 1.84, 2.5, 2.99, 3.33, 3.61), "v4-pro": (1, 1.79, 2.27, 2.49, 2.54, 2.55)}
_SPECULATION_COST = 1.3


def _scaled(prefill: float, decode: float) -> dict[str, float]:
    factors = dict.fromkeys(_PREFILL, prefill) | dict.fromkeys(_DECODE, decode)
    return {name: Timing.model_fields[name].default * factor for name, factor in factors.items()}


@dataclass(frozen=True)
class _Profile:
    family: str
    hardware: str
    source: str
    figures: dict[str, float]


_PROFILES = (
    _Profile("glm", "mi355x", "GLM-5.2-FP8 on MI355X, DP8 with EP", _scaled(1, 1)),
    _Profile("glm", "h200", "GLM-5.2-FP8 on H200, DP16 with EP", _scaled(0.745, 1.09)),
    _Profile("glm", "b300", "GLM-5.2-NVFP4 on B300, DP4 and DP8 with EP", _scaled(0.41, 0.62)),
    _Profile(
        "v4-pro",
        "gb200",
        "DeepSeek-V4-Pro on GB200, DP8 with EP",
        _scaled(0.475, 0) | {"decode_step_s": 0.0399, "decode_sequence_s": 0.1e-3},
    ),
)


@dataclass(frozen=True)
class Calibration:
    timing: Timing
    # False if the figures are those of another model, device or shape, which `source` names.
    is_calibrated: bool
    source: str


def calibrate(
    model: str, hardware: str = "mi355x", devices_per_rank: int = 1, num_drafts: int = 0
) -> Calibration:
    """The nearest published figures. A `KVFERRY_SIM_` variable overrides any of them."""
    family = "v4-pro" if re.search("deepseek-v4", model, re.IGNORECASE) else "glm"
    profile = max(_PROFILES, key=lambda p: (p.family == family, p.hardware == hardware))
    figures = dict(profile.figures)
    if num_drafts:
        figures |= {name: figures[name] * _SPECULATION_COST for name in _DECODE}
        figures["tokens_per_step"] = _ACCEPTED[family][min(num_drafts, 5)]
    given = Timing()
    timing = given.model_copy(update=figures | given.model_dump(exclude_unset=True))
    is_same_model = bool(re.search(r"glm-5|deepseek-v4-pro", model, re.IGNORECASE))
    is_calibrated = is_same_model and profile.hardware == hardware and devices_per_rank == 1
    return Calibration(timing, is_calibrated, profile.source)
