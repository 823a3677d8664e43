"""Audits, training on them, a rollout and the warning, on real time-lapses and through the real commands.

python benchmarks/rollout.py DATA WORK [SITE] [OTHER_SITE] [MINUTES]
"""

import resource
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from flcs_model.metrics import psnr
from flcs_server.admin.status import model_statuses
from flcs_server.audits import record
from flcs_server.reconstruct import images
from flcs_server.store import State, Store
from flcs_shared.images.files import list_images, read_frame
from support.brokers import wait_until
from support.services import Server, run
from support.training import train


def timed(*arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result, after = run(*arguments), resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(
        f"{arguments[1]}: {seconds:.1f} s of CPU, exit {result.returncode}. {result.stdout}".strip(),
        flush=True,
    )


def main(data, work, site="herbs", other="tray", minutes="2"):
    clips, work, sent = Path(data) / "timelapse", Path(work), []
    (work / "source").mkdir(parents=True)
    here = "--data", work / "data", "--node", "cam"

    def send(title, paths):
        for path in paths:
            sent.append(path)
            (work / "source" / f"{len(sent)}.jpg").symlink_to(path.resolve())
        where = (
            "--source",
            work / "source",
            "--state",
            work / "state",
            "--broker",
            server.url,
            "--node",
            "cam",
        )
        timed("edge", "capture", *where, "--interval", 0, "--audit-every", 8)
        server.wait_until_settled("cam", len(sent), 3600)
        record.index_all(store)
        wait_until(lambda: all(audit.psnr for audit in record.listed(store, "cam")), 3600)
        runs = store.db.execute("SELECT round(avg(psnr), 1), round(avg(gain), 2) FROM audits GROUP BY run")
        print(
            f"{title}: {model_statuses(store)['cam']}; runs {runs.fetchall()[-len(paths) // 8 :]}", flush=True
        )

    with Server(work / "data") as server, server.url and Store(work / "data") as store:
        send("Starter", list_images(clips / site / "train"))
        found = record.listed(store, "cam")
        made = [
            frame for frame in store.frames.rows(store.frames.ids()) if frame.state == State.RECONSTRUCTED
        ]
        order = {frame.id: n for n, frame in enumerate(made)}
        frames = [store.frames[audit.frame] for audit in found]
        errors = [
            audit.psnr - psnr(read_frame(sent[order[frame.id]]), rgb)
            for audit, (frame, rgb) in zip(found, images.frame_images(store, frames), strict=True)
        ]
        print(f"{len(found)} audits of {np.mean([audit.bytes for audit in found]):,.0f} B each")
        print(f"Error of true PSNR: mean {np.mean(errors):+.3f} dB, spread {np.std(errors):.3f} dB")
        print(train(*here, "--out", work / "site.flcs", "--minutes", minutes).stdout, flush=True)
        timed("server", "rollout", work / "site.flcs", *here, "--check", "--frames", clips / site / "test")
        timed("server", "rollout", work / "site.flcs", *here)
        later = list_images(clips / site / "test")
        send("Download", later[:1])
        send("After the rollout", later[1:65])
        send("Another scene", list_images(clips / other / "test")[:24])
        print(run("server", "status", "--data", work / "data").stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
