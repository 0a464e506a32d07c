"""What PyTorch's allocator guarantees, whatever its layout.

A freed block is handed out again only on the stream and in the pool that it came from. It stays
mapped until `empty_cache` or a shortage, and in a pool for as long as that has a user. So a graph may
go on writing a freed block, and that can harm only the tensors allocated there since.
"""

from dataclasses import dataclass, field
from itertools import count

CACHE = None


@dataclass(eq=False)
class Tensor:
    name: int
    size: int
    stream: int
    pool: int | None
    # The stream of its latest access, which follows all earlier ones.
    holder: int
    # The byte that fills it, if the rules say.
    value: int | None = None
    freed_at: int | None = None
    is_unmapped: bool = False


@dataclass(eq=False)
class Graph:
    name: int
    pool: int | None
    is_announced: bool
    writes: dict[Tensor, int] = field(default_factory=dict)

    def can_replay(self):
        return not any(tensor.is_unmapped for tensor in self.writes)


class Rules:
    def __init__(self):
        # Names also tell the time.
        self.names = count()
        self.live, self.freed, self.graphs, self.mem_pools = [], [], [], []
        self.capture = None

    def alloc(self, size, stream, pool):
        self.live.append(Tensor(next(self.names), size, stream, pool, holder=stream))
        return self.live[-1]

    def free(self, tensor):
        self.live.remove(tensor)
        self.freed.append(tensor)
        tensor.freed_at = next(self.names)

    def has_user(self, pool):
        users = [it.pool for it in [*self.graphs, self.capture] if it]
        return pool is not CACHE and pool in [*self.mem_pools, *users]

    def empty_cache(self):
        """A shortage does the same. During an announced capture it spares the cache itself."""
        spares_cache = self.capture and self.capture.is_announced
        for tensor in self.freed:
            is_spared = self.has_user(tensor.pool) or tensor.pool is CACHE and spares_cache
            tensor.is_unmapped |= not is_spared

    def drop_mem_pool(self, pool):
        """Its destructor empties that pool alone."""
        self.mem_pools.remove(pool)
        for tensor in self.freed:
            tensor.is_unmapped |= tensor.pool == pool

    def replay(self, graph, stream):
        """Returns the streams that may allocate the freed blocks which the graph writes."""
        ghosts = [it for it in graph.writes if it.freed_at is not None]
        for tensor in self.live:
            place = (tensor.stream, tensor.pool)
            if tensor in graph.writes:
                tensor.value, tensor.holder = graph.writes[tensor], stream
            elif any((it.stream, it.pool) == place and it.freed_at < tensor.name for it in ghosts):
                tensor.value, tensor.holder = None, stream
        return sorted({it.stream for it in ghosts} - {stream})
