"""Messages between the broker and ingest. Nodes take turns, so one that floods delays only itself."""

import threading
from collections import OrderedDict, deque

_ENTRY_COST = 100
_NODE_BYTES = 4 << 20  # Twice what a node sends before it waits.
_TOTAL_BYTES = 64 << 20
_TURN = 32
_BATCH_MESSAGES = 1024
_BATCH_BYTES = 8 << 20


class Inbox:
    """Bounded. What it drops was not acknowledged, so the node sends it again."""

    def __init__(self, *, node_bytes: int = _NODE_BYTES, total_bytes: int = _TOTAL_BYTES) -> None:
        self._node_bytes = node_bytes
        self._total_bytes = total_bytes
        self._queues: OrderedDict[str, deque[bytes]] = OrderedDict()
        self._held: dict[str, int] = {}
        self._total = 0
        self._ready = threading.Condition()

    def put(self, node: str, message: bytes) -> bool:
        cost = len(message) + _ENTRY_COST
        with self._ready:
            held = self._held.get(node, 0)
            # The second half of the room is kept for nodes with nothing waiting.
            limit = self._total_bytes // 2 if held else self._total_bytes
            if held + cost > self._node_bytes or self._total + cost > limit:
                return False
            self._queues.setdefault(node, deque()).append(message)
            self._held[node] = held + cost
            self._total += cost
            self._ready.notify()
        return True

    def discard(self, node: str) -> None:
        with self._ready:
            self._queues.pop(node, None)
            self._total -= self._held.pop(node, 0)

    def take(self, timeout: float) -> dict[str, list[bytes]]:
        """A batch, in each node's own order. Empty if nothing comes within `timeout`."""
        batch: dict[str, list[bytes]] = {}
        count = size = 0
        with self._ready:
            self._ready.wait_for(lambda: self._queues, timeout)
            while self._queues and count < _BATCH_MESSAGES and size < _BATCH_BYTES:
                node, queue = self._queues.popitem(last=False)
                messages = [queue.popleft() for _ in range(min(_TURN, len(queue)))]
                batch.setdefault(node, []).extend(messages)
                cost = sum(map(len, messages)) + _ENTRY_COST * len(messages)
                count, size = count + len(messages), size + cost
                self._total -= cost
                self._held[node] -= cost
                if queue:
                    self._queues[node] = queue
                else:
                    del self._held[node]
        return batch
