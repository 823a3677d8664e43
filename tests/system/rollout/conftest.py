import pytest

from support.plots import Plot


@pytest.fixture
def plot(tmp_path):
    return Plot(tmp_path)


@pytest.fixture
def cli(plot, monkeypatch, capsys):
    """Runs `flcs-server` on the plot's store in this process. Gives the exit code and all that it printed."""
    from flcs_server.cli import main

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["flcs-server", *map(str, arguments), "--data", str(plot.data)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return call
