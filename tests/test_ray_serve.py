import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.test_api import solo, text_of
from tests.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.ray


def test_two_replicas_answer_and_service_goes_on_when_one_is_killed(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    # Ray probes outside addresses, so it gets a network with nothing but loopback.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    command = [*isolated, sys.executable, "-m", "tests.ray_cluster", tmp_path]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=env, text=True, timeout=600)
    result = json.loads(re.search("^RESULT (.*)", output, re.MULTILINE)[1])
    assert result["before"] == result["after"] == [text_of(solo(tiny_tokenizer().encode("abc"), 8))] * 24
    pattern = r"^(?:process_start_time_seconds|nxd_generated_tokens_total) (.*)$"
    replicas = {tuple(map(float, re.findall(pattern, text, re.MULTILINE))) for text in result["scrapes"]}
    assert len(replicas) == 2 and all(min(each) > 0 for each in replicas)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": "x"}, "the one key `serve`"),
        ({"serve": "x --port 1"}, "http_options"),
        ({"serve": "x --nope"}, "mistake"),
    ],
)
def test_mistakes_in_the_config_are_named(args, message):
    from nxd_generation.ray_serve import build

    with pytest.raises(ValueError, match=message):
        build(args)
