"""A day's jobs through the cab's API, against live daemons."""

import pytest

from hil.bench.cab import MOSQUITTO, MOSQUITTO_SKIP_REASON
from hil.bench.day import Farm, HttpOperator, check_day, run_day


@pytest.mark.skipif(not MOSQUITTO, reason=MOSQUITTO_SKIP_REASON)
def test_a_day_on_a_boom_of_three_sections(tmp_path):
    with Farm(tmp_path, is_boom=True) as farm:
        check_day(run_day(farm, HttpOperator(farm.sections[0])))
