"""Where the server keeps its data."""

from pathlib import Path


def data_folder(given: Path | None) -> Path:
    from platformdirs import user_data_path

    return given or user_data_path("flcs") / "server"
