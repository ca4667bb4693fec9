import pytest

from mec_core.errors import MecflError
from mec_core.system.state_files import read_state_file, write_state_file

MIGRATIONS = {
    1: lambda state: {"names": [state["name"]]},
    2: lambda state: {**state, "count": len(state["names"])},
}


@pytest.mark.parametrize(
    ("stored_version", "stored_state"),
    [(1, {"name": "pi"}), (2, {"names": ["pi"]}), (3, {"names": ["pi"], "count": 1})],
)
def test_every_version_migrates_without_changing_the_file(tmp_path, stored_version, stored_state):
    path = tmp_path / "state.json"
    write_state_file(path, stored_version, stored_state)
    stored_bytes = path.read_bytes()
    assert read_state_file(path, 3, MIGRATIONS) == {"names": ["pi"], "count": 1}
    assert path.read_bytes() == stored_bytes


def test_newer_version_is_rejected(tmp_path):
    write_state_file(tmp_path / "state.json", 4, {})
    with pytest.raises(MecflError, match=r"newer mecfl \(format version 4"):
        read_state_file(tmp_path / "state.json", 3, MIGRATIONS)


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version": "1"}', '{"version": 0}', '{"version": 1}']
)
def test_damaged_file_is_reported(tmp_path, text):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(MecflError, match="is damaged"):
        read_state_file(tmp_path / "state.json", 3, MIGRATIONS)
