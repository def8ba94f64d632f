"""A provider's own web tools are withheld from a task that limits the network."""

import pytest

from pytest_benchflow.models.dialects.web_tools import without_web_tools
from pytest_benchflow.models.dialects.wire import ModelRequest
from tests.support.models import BASH, completion, endpoint, proxied


@pytest.mark.parametrize("offline", [False, True])
async def test_a_provider_does_not_browse_for_an_offline_task(tmp_path, offline):
    async with (
        endpoint(lambda http, _: http.reply(200, completion())) as (url, seen),
        proxied(tmp_path / "r", base_url=url, offline=offline) as rig,
    ):
        assert (await rig.chat(web_search_options={})).status_code == 200
    assert ("web_search_options" not in seen[0].body, bool(rig.journal.notes)) == (offline, offline)
    assert seen[0].body["tools"] == [BASH]


@pytest.mark.parametrize(
    "tool", [{"type": "web_search_20250305", "name": "web_search"}, {"type": "mcp"}, {"google_search": {}}]
)
def test_only_web_tools_are_withheld(tool):
    own = {"name": "web_search", "input_schema": {}}
    assert without_web_tools(ModelRequest("chat", "generate", "m", False, {"tools": [tool, own]})).body == {
        "tools": [own]
    }
