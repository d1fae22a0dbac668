"""The last line of an `up` follows the critical path of the node that was done last."""

from dynamic_providers._shared.timeline.spans import Span
from dynamic_providers._shared.timeline.summary import line


def spans(node, *rows):
    return [Span(node, *row) for row in rows]


FIRST_UP = spans(
    "chat-1",
    ("machine", 4, 90),
    ("login", 90, 93),
    ("setup", 93, 95),
    ("engine install", 95, 130),
    ("model download", 95, 220),
    ("your steps", 95, 100),
    ("load and test", 221.5, 250),
)


def test_only_work_that_was_waited_for_counts():
    others = spans("chat-0", ("machine", 1, 200), ("login", 200, 240))
    assert line([*others, *FIRST_UP], 0, ["chat-0", "chat-1"]) == (
        "chat-1, the last of 2 nodes, took 4 min 10 s: machine 1 min 30 s, login 3.0 s, "
        "setup 2.0 s, model download 2 min 5 s, load and test 28 s, waiting 1.5 s"
    )


def test_a_long_step_beside_the_engine_is_the_path():
    recorded = spans("a", ("login", 1, 2), ("load and test", 2, 30), ("your steps", 2, 59.7))
    assert line(recorded, 0, []) == "a took 1 min 0 s: login 1.0 s, your steps 58 s, waiting 1.0 s"


def test_there_is_no_line_if_no_node_had_work():
    assert line([], 0, []) is None
