"""The topologies that come with kvferry."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package; a checkout has them at its top.
FOLDER = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
)


def topologies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}


def locate(file: str) -> Path | None:
    """`file` as a path if there is one, or else as the name of a shipped topology."""
    path = Path(file).expanduser()
    return path if path.exists() and not path.is_dir() else topologies().get(file)
