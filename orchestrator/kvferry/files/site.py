"""The site file: where to serve."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kvferry.files.schema import Count, Environment, Section, Whole, Words

_HOST = r"^[A-Za-z0-9:][A-Za-z0-9._:-]*$"


class Host(Section):
    name: str = Field(pattern=_HOST)
    address: str | None = Field(None, pattern=_HOST, description="How other hosts reach it.")


def _named(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


class Site(Section):
    format: Literal[1] = Field(1, description="The version of this file format.")
    target: Literal["local", "docker", "ray", "slurm", "kubernetes"] = "local"
    hosts: list[Annotated[Host, BeforeValidator(_named)]] = []
    devices: Count | None = Field(None, description="Devices per host, if not the hardware's.")
    engines_per_device: Count = Field(1, description="How many engines may share a device.")
    base_port: Annotated[Whole, Field(ge=1024, le=65000)] | None = Field(
        None, description="The first of the engines' ports on each host."
    )
    models: str | None = Field(None, description="A folder that holds models, each in a folder.")
    interface: str | None = Field(None, description="The network interface between hosts.")
    rdma_devices: Words = Field([], description="The RDMA devices that carry caches and experts.")
    env: Environment = Field({}, description="Variables for every engine. null unsets one.")
    catalog: Words = Field([], description="Files or folders that extend the catalog.")
