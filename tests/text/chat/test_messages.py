import re

import pytest

from nxd_generation.text.chat.content import MAX_PARTS
from nxd_generation.text.chat.messages import MAX_MESSAGES, read_messages
from tests.text.test_prompts import user


def test_messages_become_a_role_and_a_string():
    messages = [
        {"role": "developer", "content": "{{ x }}"},
        user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) | {"name": "Ann"},
        {"role": "assistant", "content": None, "tool_calls": None, "refusal": None, "annotations": []},
    ]
    assert read_messages(messages) == [
        {"role": "system", "content": "{{ x }}"},
        {"role": "user", "content": "a\nb", "name": "Ann"},
        {"role": "assistant", "content": ""},
    ]


@pytest.mark.parametrize(
    ("messages", "named"),
    [
        ("hi", "`messages` must be a list"),
        ([], "`messages` must be a list"),
        (["hi"], "`messages.0` must be an object"),
        ([{"role": "User", "content": "a"}], "`messages.0.role` must be one of"),
        ([{"role": ["user"], "content": "a"}], "`messages.0.role`"),
        ([user("a"), {"role": "function", "content": "a"}], "got 'function'"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], "a JSON object as its `arguments`"),
        ([user(None)], "`messages.0.content` must be"),
        ([{"role": "assistant", "content": None, "tool_calls": [{}]}], "`messages.0.tool_calls.0` must have"),
        ([user([{"type": "image_url"}])], "image_url"),
        ([user(["a"])], "`messages.0.content.0` must be an object"),
        ([user([{"type": "text"}])], "`messages.0.content.0.text`"),
        ([user("a")] * (MAX_MESSAGES + 1), f"the limit is {MAX_MESSAGES}"),
        ([user([{}] * (MAX_PARTS + 1))], f"the limit is {MAX_PARTS}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_named(messages, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        read_messages(messages)
