"""Random programs that are right by the rules of PyTorch's allocator.

A program is a list of steps. Each names a method of `Player`, followed by its arguments.
"""

from random import Random

from differential.rules import CACHE, Graph, Rules

MIB = 1 << 20
# The first is the default stream, the last an ExternalStream, and the others are PyTorch's own.
STREAMS = range(5)
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
MAX_LIVE = 20
# What can be left out, to see past one fault to the next.
FEATURES = ["foreign_capture", "announced_capture", "beside_capture", "short_streams", "shortage"]
FEATURES += ["events_at_capture"]
# In one program of so many, a stream is stuck for longer than a timeout would reasonably be.
STRAGGLER_EVERY, STRAGGLER_MS = 1000, 11_000


def generate(seed, without=()):
    generator = Generator(seed, without)
    for _ in range(generator.random.randint(30, 90)):
        generator.step()
    if seed % STRAGGLER_EVERY == 0:
        generator.shortage(STRAGGLER_MS)
    generator.check_all()
    return generator.steps


class Generator:
    def __init__(self, seed, without):
        self.random, self.rules, self.steps = Random(seed), Rules(), []
        # The streams and tensors that work outside the open capture must leave alone.
        self.captured_streams, self.captured_tensors = [], []
        self.captured_pools = set()
        # PyTorch records the events for a `record_stream` in a capture at its next allocation after
        # the capture. If another library is capturing that stream by then, this breaks the capture.
        self.has_deferred_events = False
        # Each program has a character of its own, so that some go deep on one feature.
        kinds = [self.alloc] * 5 + [self.free] * 3 + [self.use] * 2 + [self.replay] * 3
        kinds += [
            self.foreign_capture,
            self.announced_capture,
            self.churn,
            self.free_before_wait,
            self.free_workspace,
        ]
        kinds += [self.empty_cache, self.shortage, self.reset, self.mem_pool, self.short_streams]
        kinds += [self.synchronize]
        kinds = [it for it in kinds if it.__name__ not in without]
        self.works_beside_captures = "beside_capture" not in without
        self.settles_before_every_capture = "events_at_capture" in without
        self.kinds = kinds + self.random.choices(kinds, k=3) * 2
        dropped = self.random.sample([self.empty_cache, self.shortage, self.short_streams], k=2)
        self.kinds = [it for it in self.kinds if it not in dropped[: self.random.randint(0, 2)]]

    def step(self):
        self.random.choice(self.kinds)()

    def emit(self, *step):
        self.steps.append(step)

    def size(self):
        most = self.random.choice([4096, MIB, 8 * MIB, 40 * MIB, 40 * MIB, 96 * MIB])
        return self.random.choice([most, self.random.randint(1, most)])

    def stream(self, but=None):
        return self.random.choice([it for it in STREAMS if it not in [but, *self.captured_streams]])

    def pool(self):
        """PyTorch routes to a pool once at a time."""
        captured = self.rules.capture and self.rules.capture.pool
        return self.random.choice(
            [CACHE] * 3 + [it for it in self.rules.mem_pools if it != captured]
        )

    def tensors(self):
        """Those that work outside the capture may use."""
        busy = self.captured_streams
        idle = (it for it in self.rules.live if it.stream not in busy and it.holder not in busy)
        return [it for it in idle if it not in self.captured_tensors]

    def new(self, stream, pool=CACHE, size=None):
        tensor = self.rules.alloc(size or self.size(), stream, pool)
        self.emit("alloc", tensor.name, tensor.size, stream, pool)
        self.has_deferred_events &= self.rules.capture is not None
        return tensor

    def drop(self, tensor):
        self.rules.free(tensor)
        self.emit("free", tensor.name)

    def move(self, tensor, stream):
        if tensor.holder != stream:
            self.emit("wait", stream, tensor.holder)
            tensor.holder = stream

    def fill(self, tensor):
        tensor.value = self.random.randint(1, 255)
        self.emit("fill", tensor.name, tensor.holder, tensor.value)

    def check(self, tensor):
        if tensor.value is not None:
            self.emit("check", tensor.name, tensor.holder, tensor.value)

    def check_late(self, tensor, stream, milliseconds=1):
        self.move(tensor, stream)
        self.emit("stall", stream, milliseconds)
        self.check(tensor)

    def check_all(self):
        for tensor in self.tensors():
            self.check(tensor)

    def release(self, tensor):
        """Frees it in one of the two ways that PyTorch documents."""
        self.check(tensor)
        # During an announced capture PyTorch takes every `record_stream` to be for captured work,
        # and forgets it afterwards.
        is_forgotten = self.rules.capture and self.rules.capture.is_announced
        if tensor.holder != tensor.stream and self.random.random() < 0.6 and not is_forgotten:
            self.emit("record_stream", tensor.name, tensor.holder)
        else:
            self.move(tensor, tensor.stream)
        self.drop(tensor)

    # The kinds of step.

    def alloc(self, but=None):
        self.fill(self.new(self.stream(but), self.pool()))
        if but is None and len(self.rules.live) > MAX_LIVE:
            self.free()

    def free(self):
        if tensors := self.tensors():
            self.release(self.random.choice(tensors))

    def use(self):
        if tensors := self.tensors():
            tensor = self.random.choice(tensors)
            self.check_late(tensor, self.stream())
            if self.random.random() < 0.5:
                self.fill(tensor)

    def churn(self):
        """Leaves holes, and asks for more than any of them holds."""
        stream, pool, size = self.stream(), self.pool(), self.random.randint(12, 32) * MIB
        row = [self.new(stream, pool, size) for _ in range(6)]
        for tensor in row[::2]:
            self.drop(tensor)
        for tensor in [*row[1::2], self.new(stream, pool, 5 * size // 2)]:
            self.fill(tensor)
        for tensor in row[1::2]:
            self.release(tensor)

    def free_before_wait(self):
        """The block's own stream waits for its user only after the free, as in FSDP."""
        if tensors := self.tensors():
            tensor = self.random.choice(tensors)
            self.check_late(tensor, self.stream(but=tensor.stream))
            self.drop(tensor)
            for _ in range(self.random.randint(1, 3)):
                self.alloc(but=tensor.stream)
            if self.empty_cache in self.kinds and self.random.random() < 0.3:
                self.empty_cache()
            self.emit("wait", tensor.stream, tensor.holder)

    def free_workspace(self):
        """Frees a tensor that a graph still writes."""
        if used := [
            it for graph in self.rules.graphs for it in graph.writes if it in self.rules.live
        ]:
            self.release(self.random.choice(used))

    def synchronize(self):
        self.emit("synchronize")

    def empty_cache(self):
        self.rules.empty_cache()
        self.emit("empty_cache")

    def shortage(self, milliseconds=1):
        """Leaves room for one block, and passes that from stream to stream."""
        size = self.random.randint(100, 300) * MIB
        self.rules.empty_cache()
        self.emit("limit", size + 24 * MIB)
        for turn in range(self.random.randint(2, 4)):
            tensor = self.new(self.stream(), size=size)
            self.fill(tensor)
            self.check_late(tensor, self.stream(but=tensor.stream), 1 if turn else milliseconds)
            self.release(tensor)
        if self.random.random() < 0.3:
            self.emit("refuse", self.stream())
        self.emit("limit", None)

    def mem_pool(self):
        unused = [
            it for it in self.rules.mem_pools if it not in [g.pool for g in self.rules.graphs]
        ]
        if unused and self.random.random() < 0.4:
            self.rules.drop_mem_pool(unused[0])
            self.emit("drop_mem_pool", unused[0])
        elif len(self.rules.mem_pools) < 2:
            self.rules.mem_pools.append(next(self.rules.names))
            self.emit("mem_pool", self.rules.mem_pools[-1])

    def short_streams(self):
        self.rules.empty_cache()
        self.emit("short_streams", self.random.randint(2, 8), self.size(), self.pool())

    def foreign_capture(self):
        self.capture(is_announced=False)

    def announced_capture(self):
        self.capture(is_announced=True)

    def capture(self, is_announced):
        if len(self.rules.graphs) >= 4:
            self.reset()
        CaptureGenerator(self, is_announced).generate()

    def replay(self):
        if graphs := [it for it in self.rules.graphs if it.can_replay()]:
            graph, stream = self.random.choice(graphs), self.stream()
            for other in STREAMS:
                self.emit("wait", stream, other)
            self.emit("stall", stream, 1)
            self.emit("replay", graph.name, stream)
            for other in self.rules.replay(graph, stream):
                self.emit("wait", other, stream)
            if self.random.random() < 0.5:
                self.check_all()

    def reset(self):
        if self.rules.graphs:
            graph = self.random.choice(self.rules.graphs)
            self.rules.graphs.remove(graph)
            self.emit("reset", graph.name)


class CaptureGenerator:
    """One capture, by PyTorch or by another library, with other work going on beside it."""

    def __init__(self, outer, is_announced):
        self.outer, self.random, self.rules, self.emit = (
            outer,
            outer.random,
            outer.rules,
            outer.emit,
        )
        self.main, self.side = self.random.sample(STREAMS[1:], k=2)
        self.mode = self.random.choice([GLOBAL, THREAD_LOCAL, RELAXED, RELAXED])
        name = next(self.rules.names)
        shared = [it.pool for it in self.rules.graphs if it.is_announced]
        # PyTorch 2.11 fails an assertion on a pool whose graphs have all been reset.
        shared += [it for it in self.rules.mem_pools if it not in outer.captured_pools]
        pool = self.random.choice([name, name, *shared]) if is_announced else CACHE
        self.graph = Graph(name, pool, is_announced)
        self.temporaries = []
        outer.captured_pools.add(pool)

    def generate(self):
        outer, graph = self.outer, self.graph
        workspaces = self.random.sample(outer.tensors(), k=min(2, len(outer.tensors())))
        for tensor in workspaces:
            outer.move(tensor, tensor.stream)
        events_may_break_it = self.mode != RELAXED or outer.has_deferred_events
        if events_may_break_it and (not graph.is_announced or outer.settles_before_every_capture):
            self.emit("settle")
            outer.has_deferred_events = False
        self.emit("begin_capture", graph.name, self.main, self.mode, graph.pool)
        self.rules.capture = graph
        outer.captured_streams, outer.captured_tensors = [self.main, self.side], workspaces
        self.write(self.new(self.main))
        for _ in range(self.random.randint(1, 8)):
            self.random.choice([self.work, self.work, self.workspace, self.fork, self.beside])()
        self.emit("end_capture", graph.name, self.main)
        self.rules.capture, outer.captured_streams, outer.captured_tensors = None, [], []
        self.rules.graphs.append(graph)

    def new(self, stream):
        pool = self.graph.pool if self.graph.is_announced else self.outer.pool()
        tensor = self.rules.alloc(self.outer.size(), stream, pool)
        # An announced capture finds its pool by itself.
        self.emit(
            "alloc", tensor.name, tensor.size, stream, CACHE if self.graph.is_announced else pool
        )
        self.temporaries.append(tensor)
        return tensor

    def write(self, tensor, stream=None):
        self.graph.writes[tensor] = self.random.randint(1, 255)
        self.emit("fill", tensor.name, stream or self.main, self.graph.writes[tensor])

    def read(self, tensor, stream):
        self.emit("check_in_graph", tensor.name, stream, self.graph.writes[tensor])

    def work(self, stream=None):
        stream = stream or self.main
        self.write(self.new(stream), stream)
        own = [it for it in self.temporaries if it.stream == stream]
        for tensor in self.random.sample(own, k=self.random.randint(0, len(own))):
            self.read(tensor, stream)
            self.temporaries.remove(tensor)
            self.outer.drop(tensor)

    def workspace(self):
        if live := [it for it in self.outer.captured_tensors if it in self.rules.live]:
            tensor = self.random.choice(live)
            self.write(tensor)
            if self.random.random() < 0.3:
                self.outer.drop(tensor)

    def fork(self):
        """Two branches, of which the second reads a tensor of the first."""
        passed = self.new(self.main)
        self.temporaries.remove(passed)
        self.write(passed)
        self.emit("wait", self.side, self.main)
        self.work(self.side)
        self.read(passed, self.side)
        # PyTorch would query the captured event of a capture that it does not know of.
        if self.graph.is_announced:
            self.emit("record_stream", passed.name, self.side)
            self.outer.has_deferred_events = True
            self.outer.drop(passed)
        self.work(self.main)
        self.work(self.side)
        self.emit("wait", self.main, self.side)
        if not self.graph.is_announced:
            self.outer.drop(passed)

    def beside(self):
        """In the other modes PyTorch's own calls would break the capture."""
        if self.mode == RELAXED and self.outer.works_beside_captures:
            outer = self.outer
            kinds = [
                outer.alloc,
                outer.alloc,
                outer.free,
                outer.use,
                outer.churn,
                outer.empty_cache,
            ]
            kinds += [outer.free_before_wait] + [outer.shortage] * (not self.graph.is_announced)
            self.random.choice([it for it in kinds if it in outer.kinds])()
