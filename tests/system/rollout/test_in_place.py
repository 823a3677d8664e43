"""Starter, audits, train, rollout and rollback, with real processes that are killed on the way."""

import numpy as np
import pytest

from flcs_model.load import load_model
from flcs_model.metrics import psnr
from flcs_server.admin.backup import faults
from flcs_server.admin.status import model_statuses
from flcs_server.audits import record
from flcs_server.demo import tray
from flcs_server.reconstruct.images import frame_images
from flcs_server.store import Store
from flcs_shared.images.files import read_image
from flcs_shared.wire.packet import Kind
from support.brokers import wait_until
from support.other_model import other_sampler
from support.services import Server, Service, run
from support.training import train

AUDITED, FRAMES = 24, 36


@pytest.mark.parametrize("broker", ["mosquitto"], indirect=True)
def test_every_frame_decodes_after_a_rollout_and_a_rollback_with_kills(tmp_path, broker):
    paths = tray.write_frames(tmp_path / "all", FRAMES, (96, 80))
    source, state, data, file = (tmp_path / name for name in ("source", "state", "data", "site.flcs"))
    source.mkdir()

    def capture(upto, *more):
        for path in paths[len(list(source.iterdir())) : upto]:
            (source / path.name).hardlink_to(path)
        where = "--source", source, "--state", state, "--broker", broker.url, "--node", "cam"
        return Service(tmp_path / "node.log", "edge", "capture", *where, "--interval", 0, *more)

    def restart(*victims):
        for victim in victims:
            victim.kill()
        for victim in victims:
            victim.start()

    def deliver(upto):
        with capture(upto) as node:
            assert node.process.wait(120) == 0, node.output

    def downloaded():
        return sum(path.stat().st_size for path in state.glob("samplers/*.part"))

    with Server(data, "--broker", broker.url, "--keep-images", 0) as server:
        server.wait_for("Listening")
        with Store(data) as store:
            with capture(AUDITED, "--audit-every", 4, "--max-packet", 115) as node:
                wait_until(
                    lambda: any(f.kind == Kind.AUDIT for f in store.frames.rows(store.frames.ids())), 120
                )
                restart(node, server)
                assert node.process.wait(120) == 0, node.output
            # A kill just after a frame's commit costs that frame's audit.
            wait_until(lambda: sum(bool(a.psnr) for a in record.listed(store, "cam")) >= AUDITED - 1, 120)

            trained = train("--data", data, "--out", file, "--minutes", 0.3)
            assert trained.returncode == 0, trained.stderr
            # So short a training may keep the starter's sampler, and need not pass the check.
            starter, site = load_model(None), load_model(file).replace(sampler=other_sampler())
            file.write_bytes(site.to_bytes())
            rollout = "server", "rollout", file, "--node", "cam", "--data", data
            assert "unseen frames" in run(*rollout, "--check").stdout
            assert run(*rollout, "--force").returncode == 0
            file.unlink()

            # The budget and the interval keep the node in mid-download until it is killed.
            with capture(AUDITED + 2, "--daily-budget", "150KB", "--interval", 1000) as node:
                wait_until(downloaded, 120)
                node.kill()
                held = downloaded()
                assert 0 < held < len(site.sampler.to_bytes())
                restart(server, broker)
            deliver(AUDITED + 2)
            with capture(AUDITED + 7, "--interval", 0.2) as node:
                wait_until(lambda: server.status("cam").received > AUDITED + 2, 120)
                restart(node)
                assert node.process.wait(120) == 0, node.output
            assert not model_statuses(store)["cam"].rollout

            server.kill()
            assert run("server", "rollback", "--node", "cam", "--data", data).returncode == 0
            server.start()
            deliver(AUDITED + 8)
            deliver(FRAMES)
            status = server.wait_until_settled("cam", FRAMES)
            assert not model_statuses(store)["cam"].rollout

    assert (status.received, status.reconstructed, status.missing, status.problems) == (FRAMES, FRAMES, 0, [])
    with Store(data) as store:
        assert list(faults(store, decode=True)) == []
        frames, images = zip(*frame_images(store, store.frames.between("cam")), strict=True)
    expected = [starter.id] * (AUDITED + 2) + [site.id] * 6 + [starter.id] * 4
    assert [frame.model for frame in frames] == expected
    assert np.min([psnr(read_image(path), rgb) for path, rgb in zip(paths, images, strict=True)]) > 26
