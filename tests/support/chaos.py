"""Replay a time-lapse while node, broker and server are killed, and compare it with an undisturbed run."""

import random
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np

from flcs_model.load import load_model
from flcs_server.admin.backup import faults
from flcs_server.demo import tray
from flcs_server.reconstruct import images
from flcs_server.store import Store
from flcs_shared.codec.encoder import Encoder
from flcs_shared.codec.unpack import Unpacker
from flcs_shared.images.files import read_image
from support.brokers import wait_until
from support.services import Server, Service


@dataclass(frozen=True)
class Outcome:
    kills: dict
    received: int
    missing: int
    identical: int
    """Frames whose sequence, body and decoded checksum are those of the undisturbed run."""
    largest_difference: int
    """Between any two pixels of the two runs' images. Batches differ, so floats may round otherwise."""
    faults: list


def run_with_kills(folder, broker, *, frames, kills, size=(64, 64), interval=0.05, seed=0):
    """Frames come in rounds, each with one kill or two at once, so that every kill finds work under way."""
    paths = tray.write_frames(folder / "all", frames, size)
    source, chance, done = folder / "source", random.Random(seed), Counter()
    source.mkdir()
    victims, rounds = chance.sample(["node", "broker", "server"] * -(-kills // 3), kills), []
    for victim in victims:
        if rounds and len(rounds[-1]) == 1 and victim not in rounds[-1] and chance.random() < 0.4:
            rounds[-1].append(victim)
        else:
            rounds.append([victim])
    with Server(folder / "data", "--broker", broker.url) as server:
        options = "--broker", server.url, "--node", "cam", "--state", folder / "state", "--interval", interval
        for number, doomed in enumerate(rounds):
            first, end = (frames * n // len(rounds) for n in (number, number + 1))
            for path in paths[first:end]:
                (source / path.name).hardlink_to(path)
            with Service(folder / "node.log", "edge", "capture", "--source", source, *options) as node:
                moment = chance.randint(first + 1, (first + end) // 2)
                wait_until(lambda at=moment: (status := server.status("cam")) and status.received >= at, 200)
                time.sleep(chance.uniform(0, interval))  # Land anywhere in the cycle of a frame.
                done.update(doomed if node.process.poll() is None else [])
                targets = [{"node": node, "broker": broker, "server": server}[name] for name in doomed]
                for target in targets:
                    target.kill()
                for target in targets:
                    target.start()
                assert node.process.wait(200) == 0, node.output
        status = server.wait_until_settled("cam", frames, 200 + frames)
    with Store(server.data) as store:
        compared = _compare(store, paths)
        return Outcome(dict(done), status.received, status.missing, *compared, list(faults(store)))


def _compare(store, paths):
    model = load_model(None)
    encoder, unpacker = Encoder(model.sampler), Unpacker(model.sampler)
    identical = difference = 0
    stored = images.frame_images(store, store.frames.between("cam"))
    for sequence, (path, (frame, rgb)) in enumerate(zip(paths, stored, strict=True)):
        assert rgb is not None, frame
        coded = encoder.encode(read_image(path))
        measurements = unpacker.unpack(coded.body, key=coded.key)
        expected = sequence, coded.body, measurements.checksum
        identical += (frame.sequence, store.frames.packet(frame).body, frame.checksum) == expected
        difference = max(
            difference, int(np.abs(model.reconstruct([measurements])[0].astype(int) - rgb).max())
        )
    return identical, difference
