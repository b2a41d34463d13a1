"""What a patch is: edits by anchor, and the pools that need them."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Patch:
    id: str
    summary: str

    # Whom `patches: auto` gives it to. Empty `platforms` or `connectors` mean any.
    families: tuple[str, ...]
    builds: tuple[str, ...]
    platforms: tuple[str, ...] = ()
    connectors: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()

    def is_for(
        self, family: str, build: str, platform: str, connector: str | None, traits: Collection[str]
    ) -> bool:
        return (
            family in self.families
            and build in self.builds
            and (not self.platforms or platform in self.platforms)
            and (not self.connectors or connector in self.connectors)
            and all(trait in traits for trait in self.traits)
        )
