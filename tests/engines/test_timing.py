"""The timing model against published measurements. docs/sim.md names their sources."""

import pytest

from kvferry_engines.sim.calibration import calibrate

MI355X = calibrate("GLM-5.2-FP8", "mi355x").timing
H200 = calibrate("GLM-5.2-FP8", "h200").timing
B300 = calibrate("GLM-5.2-NVFP4", "b300").timing
GB200 = calibrate("DeepSeek-V4-Pro", "gb200").timing

POINTS = {
    "mi355x lone TTFT at 28K": (MI355X.lone_ttft_s(28_672), 4.8),
    "mi355x lone TTFT at 262K": (MI355X.lone_ttft_s(262_144), 50),
    "mi355x step of 8K": (MI355X.prefill_s(8192), 1.314),
    "mi355x pool tokens/s": (8 * 28_672 / MI355X.prefill_s(28_672, busy_ranks=8), 39_340),
    "mi355x TPOT at c16": (MI355X.tpot_s(2, 29_184), 0.0337),
    "mi355x TPOT at c64": (MI355X.tpot_s(8, 29_184), 0.0402),
    "h200 prefill of 45K": (H200.prefill_s(45_000), 5.7),
    "h200 TPOT at c64": (H200.tpot_s(4, 48_000), 0.041),
    "h200 TPOT at c256": (H200.tpot_s(16, 48_000), 0.049),
    "b300 instance tokens/s": (4 * 8192 / B300.prefill_s(8192, busy_ranks=4), 47_806),
    "gb200 TPOT at c256": (GB200.tpot_s(32, 8704), 0.04123),
    "gb200 TPOT at c512": (GB200.tpot_s(64, 8704), 0.04743),
}


@pytest.mark.parametrize("point", POINTS)
def test_the_model_is_near_a_published_point(point):
    modelled, published = POINTS[point]
    assert modelled == pytest.approx(published, rel=0.15)


@pytest.mark.parametrize(
    "other", [("GLM-5.2", "h20"), ("DeepSeek-V4-Flash", "gb200"), ("GLM-5.2", "h200", 8)]
)
def test_a_borrowed_profile_is_called_uncalibrated(other):
    assert calibrate("GLM-5.2", "h200").is_calibrated
    assert not calibrate(*other).is_calibrated
