"""Which ranks hold which prefixes: one radix tree of fingerprints, and an LRU list for each rank.

Lengths and depths count chunks of a prompt's raw bytes. Work grows with the branch points on a
prompt's path, not with its length or with the number of ranks.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

CHUNK_BYTES = 512
KEY_BYTES = 8
# What is assumed of a rank that does not publish its size, until a miss says otherwise.
UNKNOWN_CAPACITY_TOKENS = 4_000_000
# A smaller remnant is not worth an entry.
_MIN_COPY_TOKENS = 64
_FEW_HOLDERS = 8
_MAX_WEIGHED_COPIES = 8
_serials = itertools.count()


class Node:
    """A run of chunks from depth `start` to `end`. A split leaves this object as the lower part."""

    __slots__ = ("children", "end", "holders", "keys", "parent", "start")

    def __init__(self, parent: "Node | None", keys: bytes, start: int) -> None:
        self.parent = parent or self
        self.keys, self.start, self.end = keys, start, start + len(keys) // KEY_BYTES
        self.children: dict[bytes, Node] = {}
        self.holders: dict[Cache, Copy] = {}


class Copy:
    """What a rank holds because of one request: depths `start` to `end` on the way to `leaf`.

    A later request takes over the part that it shares, so the rest ages alone.
    """

    __slots__ = ("chunk_tokens", "end", "extra_tokens", "is_in_use", "leaf", "serial", "start")

    def __init__(self, leaf: Node, end: int, chunk_tokens: float) -> None:
        self.leaf, self.start, self.end, self.chunk_tokens = leaf, 0, end, chunk_tokens
        # Tokens that take room and have no fingerprint, such as the answer.
        self.extra_tokens = 0.0
        self.is_in_use = True
        self.serial = next(_serials)

    @property
    def num_tokens(self) -> float:
        return (self.end - self.start) * self.chunk_tokens + self.extra_tokens


# The nodes that a prompt runs through, each with the depth to which it matches.
Path = list[tuple[Node, int]]


@dataclass(eq=False, slots=True)
class Capacity:
    """A rank's cache size. Wrong predictions move it, but never past `max_tokens`."""

    max_tokens: float = UNKNOWN_CAPACITY_TOKENS
    num_tokens: float = UNKNOWN_CAPACITY_TOKENS
    is_guess: bool = True

    def shrink_to(self, num_tokens: float) -> None:
        floor = 0 if self.is_guess else 0.85 * self.num_tokens
        self.num_tokens, self.is_guess = max(min(self.num_tokens, num_tokens), floor), False

    def grow(self, factor: float, at_least: float = 0) -> None:
        self.num_tokens = min(max(self.num_tokens * factor, at_least), self.max_tokens)


class Index:
    def __init__(self) -> None:
        self.root = Node(None, b"", 0)

    def match(self, keys: bytes) -> Path:
        path: Path = []
        node, at = self.root, 0
        while child := node.children.get(keys[at : at + KEY_BYTES]):
            if not keys.startswith(child.keys, at):
                path.append((child, child.start + num_common_chunks(child.keys, keys, at)))
                break
            path.append((child, child.end))
            node, at = child, child.end * KEY_BYTES
        return path

    def add(self, keys: bytes, path: Path) -> list[Node]:
        """Nodes that spell exactly `keys`. The caller must give each a holder."""
        nodes = [node for node, _ in path]
        last, depth = path[-1] if path else (self.root, 0)
        if depth < last.end:
            last = nodes[-1] = _split(last, depth)
        if rest := keys[depth * KEY_BYTES :]:
            if path and not last.children:  # A conversation grows in place.
                last.keys += rest
                last.end = len(keys) // KEY_BYTES
            else:
                nodes.append(Node(last, rest, depth))
                last.children[rest[:KEY_BYTES]] = nodes[-1]
        return nodes


class Cache:
    """What one rank is believed to hold, least recently used first."""

    __slots__ = ("_copies", "capacity", "index", "is_exact", "num_tokens")

    def __init__(self, index: Index, capacity: Capacity) -> None:
        self.index, self.capacity = index, capacity
        self.num_tokens = 0.0
        # KV events report each eviction, so the size is only a bound on memory.
        self.is_exact = False
        self._copies: OrderedDict[Copy, None] = OrderedDict()

    def held(self, path: Path) -> tuple[int, Copy | None]:
        """The depth to which this rank holds the path, and the copy that ends it."""
        held, deepest = 0, None
        for node, depth in path:
            copy = node.holders.get(self)
            if copy is None:
                break
            if copy.end < depth:
                return copy.end, copy
            held, deepest = depth, copy
        return held, deepest

    def store(self, keys: bytes, chunk_tokens: float, path: Path) -> Copy | None:
        """`path` is what `keys` match now."""
        if not keys or not self.capacity.num_tokens:
            return None
        nodes = self.index.add(keys, path)
        copy = Copy(nodes[-1], nodes[-1].end, chunk_tokens)
        for node in nodes:
            if older := node.holders.get(self):
                start = min(node.end, older.end)
                self.num_tokens -= (start - older.start) * older.chunk_tokens
                older.start = start
                if start == older.end and older.extra_tokens < _MIN_COPY_TOKENS:
                    self._discard(older)
            node.holders[self] = copy
        self._copies[copy] = None
        self.num_tokens += copy.end * chunk_tokens
        self._evict()
        return copy

    def settle(self, copy: Copy | None, chunk_tokens: float, extra_tokens: float) -> None:
        """A request has ended, and its true size is known. Its blocks are now the newest."""
        if copy is None:
            copy = next(reversed(self._copies), None)
            if copy is None or extra_tokens >= _MIN_COPY_TOKENS:
                copy = Copy(self.index.root, 0, 0.0)
                self._copies[copy] = None
            chunk_tokens = copy.chunk_tokens
        copy.is_in_use = False
        if copy not in self._copies:
            return
        self.num_tokens -= copy.num_tokens
        copy.chunk_tokens, copy.serial = chunk_tokens, next(_serials)
        copy.extra_tokens += extra_tokens
        self.num_tokens += copy.num_tokens
        self._copies.move_to_end(copy)
        self._evict()

    def cut(self, leaf: Node, depth: int) -> None:
        """The rank has lost the chunk at `depth` on the way to `leaf`, and so all below it."""
        while leaf.start > depth:
            leaf = leaf.parent
        copy = leaf.holders.get(self)
        if copy is None or copy.end <= depth:
            return
        lost = [leaf]
        for node in lost:
            lost += [child for child in node.children.values() if self in child.holders]
        for node in reversed(lost):
            if copy := node.holders.get(self):
                self.shorten(copy, depth)

    def shorten(self, copy: Copy, end: int) -> None:
        if copy not in self._copies:
            return
        end = max(min(end, copy.end), copy.start)
        self.num_tokens -= (copy.end - end) * copy.chunk_tokens
        copy.end, node = end, copy.leaf
        deepest = None
        while node.start >= end and node.parent is not node:
            if node.holders.get(self) is copy:
                del node.holders[self]
                deepest = deepest or node
            node = node.parent
        if deepest:
            _prune(deepest)
        copy.leaf = node
        if end == copy.start:
            self._discard(copy)

    def note_miss(self, serial: int, num_lost_tokens: float) -> None:
        """The copy with this serial had gone, so the rank holds less than all that came since."""
        newer = itertools.takewhile(lambda copy: copy.serial >= serial, reversed(self._copies))
        num_since = sum(copy.num_tokens for copy in newer)
        self.capacity.shrink_to(max(num_since - num_lost_tokens / 2, 1))
        self._evict()

    def newest_evicted(self, num_tokens: float) -> int:
        """The serial of the newest copy that so many more tokens would push out, or else -1."""
        excess, serial = self.num_tokens + num_tokens - self.capacity.num_tokens, -1
        for copy in itertools.islice(self._copies, _MAX_WEIGHED_COPIES):
            if excess <= 0:
                break
            excess, serial = excess - copy.num_tokens, copy.serial
        return serial

    def clear(self) -> None:
        for copy in list(self._copies):
            self.shorten(copy, 0)
        self.num_tokens = 0.0

    def _discard(self, copy: Copy) -> None:
        del self._copies[copy]
        self.num_tokens -= copy.extra_tokens

    def _evict(self) -> None:
        limit = 1.5 * self.capacity.max_tokens if self.is_exact else self.capacity.num_tokens
        while (excess := self.num_tokens - limit) > 0 and self._copies:
            oldest = next(iter(self._copies))
            if excess < oldest.extra_tokens:
                oldest.extra_tokens -= excess
                self.num_tokens = limit
                return
            self.num_tokens -= oldest.extra_tokens
            excess, oldest.extra_tokens = excess - oldest.extra_tokens, 0.0
            self.shorten(oldest, oldest.end - int(excess / (oldest.chunk_tokens or 1)) - 1)


def num_common_chunks(own: bytes, keys: bytes, at: int) -> int:
    """How far `own` agrees with what `keys` have from byte `at`."""
    low, high = 0, len(own) // KEY_BYTES
    if not keys.startswith(own[:KEY_BYTES], at):
        return 0
    while low < high:  # A fingerprint covers its own chunk only, so whole runs are compared.
        middle = (low + high + 1) // 2
        if keys.startswith(own[low * KEY_BYTES : middle * KEY_BYTES], at + low * KEY_BYTES):
            low = middle
        else:
            high = middle - 1
    return low


def _split(node: Node, depth: int) -> Node:
    """Returns the new upper part."""
    at = (depth - node.start) * KEY_BYTES
    upper = Node(node.parent, node.keys[:at], node.start)
    upper.holders = node.holders
    node.holders = {cache: copy for cache, copy in upper.holders.items() if copy.end > depth}
    node.parent.children[node.keys[:KEY_BYTES]] = upper
    node.parent, node.keys, node.start = upper, node.keys[at:], depth
    if node.holders or node.children:
        upper.children[node.keys[:KEY_BYTES]] = node
    return upper


def _prune(node: Node) -> None:
    while not (node.holders or node.children) and node.parent is not node:
        del node.parent.children[node.keys[:KEY_BYTES]]
        node.keys, node = b"", node.parent
    if not node.children and 0 < len(node.holders) <= _FEW_HOLDERS:
        node.end = max(min(copy.end, node.end) for copy in node.holders.values())
        node.keys = node.keys[: (node.end - node.start) * KEY_BYTES]
