"""Rules about engine builds, their known defects and their patches."""

from collections.abc import Iterator

from kvferry.catalog.entries import release
from kvferry.checks.layouts import DCP, MORIIO
from kvferry.checks.registry import rule, warning
from kvferry.findings import Finding, Location, shown, suggest
from kvferry.setup.build import UNKNOWN
from kvferry.setup.types import Setup
from kvferry_engines.patches import PATCHES

_B12X_SWITCHES = ("VLLM_DCP_GLOBAL_TOPK", "VLLM_DCP_SHARD_DRAFT")


def _at_build(setup: Setup) -> Location:
    return setup.at("build" if setup.topology.build else "image")


@rule("build")
def build_is_known(setup: Setup) -> Iterator[Finding]:
    """The build has an image and is new enough for the model. An image that the catalog does not
    know is a warning, since no rule about known defects can apply to it."""
    build, entry = setup.build, setup.model.entry
    if build.name == UNKNOWN:
        cause = f"the catalog does not know the image {setup.image_name}, nor so its defects."
        yield warning(setup.at("image"), cause, "name its `build`, or add one to the catalog.")
    if setup.is_accelerated and setup.image is None and not setup.is_local:
        cause = f"the build {build.name} has no public image."
        yield Finding(_at_build(setup), cause, "give yours as `image`.")
    if (
        setup.image
        and not setup.image.base
        and (setup.image.sources or setup.image.pip or setup.image.apt or not setup.image.name)
    ):
        yield Finding(setup.at("image"), "the image has no `base` to build on.", "give one.")
    if entry and entry.min_vllm and release(build.vllm) < release(entry.min_vllm):
        cause = f"{entry.name} needs vLLM {entry.min_vllm}, and {build.name} is {build.vllm}."
        yield Finding(_at_build(setup), cause, "use a later image.")


@rule("R4")
def wide_mori_is_fixed(setup: Setup) -> Iterator[Finding]:
    """MoRI at EP32 or wider needs the fix to `combine()`. An error on `mad-pr176`, which lacks
    it; a warning on any build but `mad-094820b5d` and `vllm-0.36.0`, which have it."""
    for pool in setup.pools.values() if "mori-combine" not in setup.build.fixes else ():
        backend = pool.flags.get("all2all-backend") or pool.env.get("VLLM_ALL2ALL_BACKEND")
        if not (pool.ep and pool.dp * pool.tp >= 32 and str(backend).startswith("mori")):
            continue
        at, subject = pool.at("data-parallel-size"), f"MoRI at EP{pool.dp * pool.tp}"
        if "mori-combine" in setup.build.lacks:
            cause = f"{subject} gives corrupt output on the build {setup.build.name}."
            yield Finding(at, cause, "use the build mad-094820b5d or vllm-0.36.0, or EP16.")
        else:
            cause = f"{subject} needs a fix to combine() that {setup.build.name} may lack."
            yield warning(at, cause, "run a retrieval test on long prompts before you serve.")


@rule("R5")
def every_cache_is_sent(setup: Setup) -> Iterator[Finding]:
    """MoRIIO moves the indexer cache as well as the MLA cache. An error on `vllm-0.23.0` without
    its patches; a warning on a build that the catalog does not know."""
    build = setup.build
    if (
        setup.connector not in MORIIO
        or not setup.model.has_indexer
        or "moriio-indexer" in build.fixes
    ):
        return
    if "moriio-indexer" not in build.lacks:
        cause = "before vLLM 0.24.0 MoRIIO leaves out the indexer cache, and this build may too."
        yield warning(_at_build(setup), cause, "name the image's `build`.")
    elif not all("moriio-layer-offsets" in setup.patches(pool) for pool in setup.pools.values()):
        cause = f"MoRIIO in {build.name} does not move the indexer cache, so long prompts fail."
        yield Finding(setup.at("patches"), cause, "use `patches: auto`, or a later build.")


@rule("moriio-ranks")
def moriio_finds_the_right_rank(setup: Setup) -> Iterator[Finding]:
    """On `vllm-0.23.0` to `vllm-0.26.0`, MoRIIO reads only from prefill's DP rank 0, and notifies
    no rank on another node."""
    is_old = setup.build.stock and release(setup.build.vllm) < (0, 27)
    fix = "use the build mad-094820b5d or vllm-0.36.0."
    for prefill, decode in setup.pairs if is_old and setup.connector in MORIIO else ():
        wide = [
            p
            for p in (prefill, decode)
            if p.dp > 1 and p.devices_per_replica > (setup.devices_per_node or 0)
        ]
        if setup.connector == "moriio-read" and prefill.dp > 1:
            cause = (
                f"{setup.build.name} would read every cache from prefill's rank 0, with no error."
            )
            yield Finding(prefill.at("data-parallel-size"), cause, fix)
        elif wide:
            cause = f"{setup.build.name} cannot notify the ranks on {wide[0].role}'s other nodes."
            yield Finding(wide[0].at("data-parallel-size"), cause, fix)


@rule("R11")
def b12x_drafts_under_dcp(setup: Setup) -> Iterator[Finding]:
    """On the b12x fork, MTP under DCP has both `VLLM_DCP_*` switches on. On a stock build those
    switches are a warning."""
    for pool in setup.pools.values():
        for name in _B12X_SWITCHES:
            needs_it = (
                setup.build.name.startswith("b12x") and pool.dcp > 1 and pool.drafter == "mtp"
            )
            if needs_it and pool.env.get(name) != "1":
                cause = f"MTP under DCP on {setup.build.name} needs {name}=1."
                yield Finding(pool.at(name, DCP), cause, "remove it from `env`; it is the default.")
            elif setup.build.stock and name in pool.env:
                cause = f"{name} belongs to the b12x fork, and {setup.build.name} ignores it."
                yield warning(pool.at(name), cause, "remove it, or use the fork's image.")


@rule("R12")
def patches_suit_the_build(setup: Setup) -> Iterator[Finding]:
    """Each patch exists, and none that the build needs is left out. One that is not known to
    suit the build is a warning, since a patch that mends one image can break another."""
    at = setup.at("patches")
    for pool in setup.pools.values():
        chosen = setup.patches(pool)
        for name in (name for name in setup.needed_patches(pool) if name not in chosen):
            cause = f"{setup.build.name} needs the patch {name} for this topology."
            yield Finding(at, cause, "use `patches: auto`, or add it to the list.")
        for name in chosen:
            if name not in PATCHES:
                fix = suggest(name, ["auto", "none", *PATCHES])
                yield Finding(at, f"there is no patch {shown(name)}.", fix)
            elif setup.build.name not in PATCHES[name].builds:
                cause = f"the patch {name} is not known to suit the build {setup.build.name}."
                yield warning(at, cause, "try it in the image first: `kvferry patch status`.")
