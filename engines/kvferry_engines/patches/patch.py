"""What a patch is: edits by anchor, signs that say if it fits, and the pools that need it."""

from collections.abc import Collection
from dataclasses import dataclass

SPARSE_MLA_FAMILIES = ("glm-dsa", "deepseek-v32")
ALL_FAMILIES = (*SPARSE_MLA_FAMILIES, "deepseek-v3", "deepseek-v4", "deepseek-v41")


@dataclass(frozen=True)
class Place:
    """A class or function, by its file under the `vllm` package and its dotted name."""

    file: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"


@dataclass(frozen=True)
class Edit:
    """Replaces whole lines, which must occur once in their place, at any indentation."""

    place: Place
    anchor: str
    replacement: str


@dataclass(frozen=True)
class Sign:
    """Text whose presence in a place tells what kind of vLLM this is."""

    place: Place
    text: str


@dataclass(frozen=True, kw_only=True)
class Patch:
    id: str
    summary: str

    # Whom `patches: auto` gives it to. Empty `platforms` or `connectors` mean any.
    families: tuple[str, ...]
    builds: tuple[str, ...]
    platforms: tuple[str, ...] = ()
    connectors: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    spared: tuple[tuple[str, str], ...] = ()  # Pairs of a build and a connector that do without.

    edits: tuple[Edit, ...]
    own_fix: tuple[Sign, ...]  # Together, they show that this vLLM has fixed the defect itself.
    relies_on: tuple[Sign, ...] = ()  # Code beyond the anchors that the replacements use.
    needs: tuple[str, ...] = ()  # Patches without which this one would do harm.

    @property
    def files(self) -> list[str]:
        return sorted({edit.place.file for edit in self.edits})

    @property
    def is_automatic(self) -> bool:
        """Otherwise no known build needs it, and it is applied only when it is named."""
        return bool(self.builds)

    def is_for(
        self, family: str, build: str, platform: str, connector: str | None, traits: Collection[str]
    ) -> bool:
        return (
            family in self.families
            and build in self.builds
            and (not self.platforms or platform in self.platforms)
            and (not self.connectors or connector in self.connectors)
            and all(trait in traits for trait in self.traits)
            and (build, connector) not in self.spared
        )
