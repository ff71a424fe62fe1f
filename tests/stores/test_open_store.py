import pytest

from hal_engine.core.errors import ConfigError
from hal_engine.stores import open_store


@pytest.mark.parametrize("url", ["sqlite:///new dir/é#1.db", "sqlite:///{}/new dir/é#1.db?synchronous=full"])
async def test_the_file_and_its_folder_appear_only_on_entering(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store(url.format(tmp_path))
    assert not list(tmp_path.iterdir())
    async with store:
        assert (tmp_path / "new dir/é#1.db").is_file()


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("mysql://ann:hunter2@localhost/hal", "Use memory://"),
        ("password=hunter2 host=localhost", "Use memory://"),
        ("sqlite://ann:hunter2@localhost/hal.db", "sqlite:///relative"),
        ("sqlite://hal.db", "sqlite:///relative"),
        ("sqlite:///", "sqlite:///relative"),
        ("sqlite:///:memory:", "Use memory://"),
        ("", "Use memory://"),
        ("sqlite:///hal.db?password=hunter2", "takes: synchronous"),
        ("sqlite:///hal.db?synchronous=off", "normal or full"),
        ("memory://?max_logs=hunter2", "max_logs must be a whole number"),
        ("memory://?max_logs=1&max_logs=2", "repeated"),
        ("memory://?max_bytes=0", "at least 1"),
    ],
)
def test_a_bad_url_gets_a_remedy_and_is_not_quoted(url, remedy):
    with pytest.raises(ConfigError, match=remedy) as refusal:
        open_store(url)
    assert "hunter2" not in str(refusal.value)
