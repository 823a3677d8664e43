import pytest


@pytest.fixture(autouse=True)
def own_feature_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("flcs_model.classify.backbone.user_cache_path", lambda name: tmp_path / "cache")
