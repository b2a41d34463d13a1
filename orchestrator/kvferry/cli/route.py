"""`kvferry route`: the router alone, in front of engines that someone else started."""

import os
from pathlib import Path
from typing import Annotated

import typer

_URL_HELP = "Repeat it for each engine."


def route(
    prefill: Annotated[
        list[str] | None, typer.Option(metavar="URL", help=f"A prefill engine. {_URL_HELP}")
    ] = None,
    decode: Annotated[
        list[str] | None, typer.Option(metavar="URL", help=f"A decode engine. {_URL_HELP}")
    ] = None,
    aggregated: Annotated[
        list[str] | None, typer.Option(metavar="URL", help=f"An engine that does both. {_URL_HELP}")
    ] = None,
    connector: Annotated[
        str | None,
        typer.Option(help="nixl (default), kvferry, nixl-push, moriio, moriio-read or mooncake."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Address to listen on (default 127.0.0.1).")
    ] = None,
    port: Annotated[int | None, typer.Option(help="Port to listen on (default 8000).")] = None,
    ttft_slo: Annotated[
        str | None, typer.Option(help="Target for the first token: 5s, or 3x a lone cold prefill.")
    ] = None,
    tpot_slo: Annotated[
        str | None, typer.Option(help="Target for each further token, such as 50ms.")
    ] = None,
    local_prefill: Annotated[
        str | None, typer.Option(help="`auto` (default) prefills on D where that pays; or `never`.")
    ] = None,
    canary_interval: Annotated[
        str | None, typer.Option(help="Time between canaries; 0 is off. By default, under 1% load.")
    ] = None,
    auth: Annotated[
        str | None, typer.Option(help="`none` serves without an API key off loopback too.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(help="Certificate chain (PEM); turns TLS on.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key (PEM).")] = None,
    grpc_port: Annotated[int | None, typer.Option(help="Also serve gRPC on this port.")] = None,
    discovery_port: Annotated[
        int | None, typer.Option(help="Take MoRIIO engines' registrations on this port.")
    ] = None,
    state_file: Annotated[
        Path | None, typer.Option(help="Keeps added engines over a restart.")
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Any other router option, as probe_timeout=20s."
        ),
    ] = None,
) -> None:
    """Run the router alone, in front of engines that someone else started.

    Each option is also a KVFERRY_ variable. Secrets are variables only: KVFERRY_API_KEY,
    KVFERRY_CONTROL_TOKEN and KVFERRY_ENGINE_API_KEY.
    """
    flags = {
        name: value for name, value in locals().items() if value is not None and name != "option"
    }
    overrides = _parse_options(option or []) | flags
    sources = {"prefill", "decode", "aggregated", "discovery_port", "state_file", "control_token"}
    if not any(name in overrides or os.environ.get(f"KVFERRY_{name.upper()}") for name in sources):
        raise typer.BadParameter(
            "name the engines: --prefill URL --decode URL, or --aggregated URL"
        )

    from kvferry_router.server import main

    raise typer.Exit(main(**overrides))


def _parse_options(pairs: list[str]) -> dict[str, object]:
    from kvferry_router.settings import RouterOptions

    options: dict[str, object] = {}
    for pair in pairs:
        key, has_value, value = pair.partition("=")
        key = key.replace("-", "_")
        if not has_value or key not in RouterOptions.model_fields:
            keys = ", ".join(RouterOptions.model_fields)
            raise typer.BadParameter(
                f"write KEY=VALUE, where KEY is one of {keys}", param_hint="--set"
            )
        options[key] = value
    return options
