import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_that_the_architecture_page_names_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    named = re.findall(r"`(shared|edge|model|server)/(?!flcs)([\w/.]+)`", page)
    assert len(named) > 50
    assert [path for top, path in named if not (ROOT / top / f"flcs_{top}" / path).exists()] == []
