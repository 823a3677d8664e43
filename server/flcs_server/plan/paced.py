"""flcs as a node sends it under a hard daily budget, which sizes each frame by itself."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from flcs_edge.camera import Frame
from flcs_edge.config import load_config
from flcs_edge.outbox import Outbox
from flcs_edge.recorder import Recorder
from flcs_model.model import Model
from flcs_server.bench.codec import Encoded
from flcs_server.bench.ours import Flcs
from flcs_shared.images import Rgb
from flcs_shared.protocol import extend_chain


@dataclass(frozen=True)
class Paced(Flcs):
    """One stream, which each `encode` carries on. The quality is the node's, whatever `setting` says."""

    recorder: Recorder = field(kw_only=True)
    outbox: Outbox = field(kw_only=True)

    def encode(self, frames: Iterable[Rgb], setting: int) -> Encoded:
        packets, start = [], time.process_time()
        for rgb in frames:
            packets.append(self.recorder.store(Frame(rgb, time.time())).packet.to_bytes())
            if sent := self.outbox.backlog(max_bytes=1, max_packets=1):  # A backlog would slow the pace.
                self.outbox.confirm(sent.stream, sent.oldest + 1, extend_chain(sent.base, packets[-1]))
        return Encoded(packets, time.process_time() - start)


@contextmanager
def paced(model: Model, settings: Mapping[str, Any]) -> Iterator[Paced]:
    """The recorder of a node with these settings, on an outbox that is thrown away."""
    with TemporaryDirectory() as state, closing(Outbox(Path(state), "plan")) as outbox:
        config = load_config(None, **settings, state=Path(state), node="plan")
        yield Paced(model, recorder=Recorder(config, outbox, model.sampler), outbox=outbox)
