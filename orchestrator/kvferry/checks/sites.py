"""Rules about the site and its target."""

import re
from collections.abc import Iterator

from kvferry.checks.registry import rule, warning
from kvferry.files.site import KEY_TARGETS, parse_mount
from kvferry.findings import Finding
from kvferry.planning.site import site_of, time_to_stop_s
from kvferry.setup.types import Setup

_SECRET = re.compile(
    r"HF_TOKEN|\w*_(HUB_TOKEN|API_KEY|ACCESS_KEY|(ACCESS|AUTH|SESSION)_TOKEN|SECRET|PASSWORD)"
)


@rule("site-target")
def keys_suit_the_target(setup: Setup) -> Iterator[Finding]:
    """The site asks nothing of its target that the target would ignore or cannot do."""
    site = site_of(setup)
    for key in sorted(site.model_fields_set & KEY_TARGETS.keys()):
        if site.target not in KEY_TARGETS[key]:
            cause = f"`{key}` has no effect on the target {site.target}."
            fix = f"remove it, or set `target` to {' or '.join(KEY_TARGETS[key])}."
            yield warning(setup.site_at(key), cause, fix)
    if site.engines_per_device > 1 and site.target in ("ray", "kubernetes"):
        cause = f"{site.target} gives each device to one engine."
        yield Finding(setup.site_at("engines_per_device"), cause, "remove `engines_per_device`.")
    if site.spare_nodes and site.hosts:
        cause = "the job already gets all of the `hosts`."
        yield Finding(setup.site_at("spare_nodes"), cause, "list the spare nodes under `hosts`.")
    if site.target != "kubernetes" and any(parse_mount(text).is_claim for text in site.mounts):
        cause = "only Kubernetes can mount a claim."
        yield Finding(setup.site_at("mounts"), cause, "give a path on the hosts.")
    if site.target == "kubernetes" and setup.topology.router.tls_cert:
        cause = "the router's pod has no way to get this certificate."
        yield Finding(setup.at("router", "tls_cert"), cause, "end TLS at an Ingress or a Gateway.")


@rule("time-limit")
def job_outlasts_its_start(setup: Setup) -> Iterator[Finding]:
    """A Slurm job's time limit covers the readiness budget."""
    limit_s, stop_s = site_of(setup).time_limit, time_to_stop_s(setup)
    if limit_s is not None and limit_s <= setup.ready_timeout_s + stop_s:
        yield Finding(
            setup.site_at("time_limit"),
            f"the job may run for {limit_s / 60:g} min, but start-up may take "
            f"{setup.ready_timeout_s / 60:g} min and stopping {stop_s} s.",
            "raise `time_limit` (write it as 90m or 8h), or lower `ready_timeout`.",
        )


@rule("secret")
def secrets_stay_out_of_files(setup: Setup) -> Iterator[Finding]:
    """No `env` holds a secret, since `plan` shows those values and `render` writes them."""
    for pool in setup.pools.values():
        for name, value in pool.env.values().items():
            if value and (_SECRET.fullmatch(name) or name in site_of(setup).secrets):
                fix = f"remove it, export it, and put `secrets: [{name}]` in the site file."
                yield Finding(pool.at(name), f"{name} is a secret, and would be written out.", fix)
