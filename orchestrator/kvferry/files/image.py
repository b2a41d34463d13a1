"""An image that has to be built: a base, and pinned sources to put on top of it."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from kvferry.files.schema import Environment, Section, Words

ImageName = Annotated[str, Field(pattern=r"^[A-Za-z0-9/.][A-Za-z0-9._:/@#+-]*$")]


class Source(Section):
    repository: str = Field(pattern=r"^(https|ssh|git)://\S+$")
    commit: str = Field(pattern=r"^[0-9a-f]{7,40}$", description="A commit, since branches move.")
    replaces: Words = Field([], description="Packages of the base image to remove first.")
    isolated: bool = Field(False, description="Build in pip's own clean environment.")


class Image(Section):
    name: ImageName | None = Field(None, description="What the image is, or will be, called.")
    base: ImageName | None = Field(None, description="The image to build on.")
    apt: Words = []
    pip: Words = []
    env: Environment = Field({}, description="For the build. {arch} is the hardware's.")
    sources: list[Source] = []

    @property
    def origin(self) -> str | None:
        """The existing image that says which build this is."""
        return self.base or self.name


def _named(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


ImageOrName = Annotated[Image, BeforeValidator(_named)]
