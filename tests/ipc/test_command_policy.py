"""Delayed and reordered commands, on a simulated clock."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.core.events import OperatorCommand
from sprayerd.errors import SprayerError
from sprayerd.ipc.command_policy import COMMAND_TTL_S, CommandPolicy

ACTIONS = st.sampled_from(["arm", "disarm", "prime", "pulse"])


@given(st.lists(st.tuples(ACTIONS, st.floats(0, 5), st.floats(0, 3)), max_size=20))
def test_opening_command_issued_before_a_disarm_never_executes_after_it(deliveries):
    policy, executed = CommandPolicy(), []
    for action, issued_s, delay_s in sorted(deliveries, key=lambda delivery: delivery[1] + delivery[2]):
        command = OperatorCommand(issued_s, action)
        with suppress(SprayerError):
            policy.check_command(command, issued_s + delay_s)
            policy.record_execution(command, issued_s + delay_s)
            if action != "disarm":
                assert delay_s <= COMMAND_TTL_S
                assert all(earlier.at_s < issued_s for earlier in executed if earlier.action == "disarm")
            executed.append(command)
    assert sum(command.action == "disarm" for command in executed) == sum(row[0] == "disarm" for row in deliveries)


@pytest.mark.parametrize("issued_s", [100 - COMMAND_TTL_S, 100.1, float("nan"), float("inf"), -float("inf")])
def test_expired_or_invalid_issue_time_rejects_arm_but_not_disarm(issued_s):
    policy = CommandPolicy()
    with pytest.raises(SprayerError, match="expired"):
        policy.check_command(OperatorCommand(issued_s, "arm"), 100)
    policy.check_command(OperatorCommand(issued_s, "disarm"), 100)
