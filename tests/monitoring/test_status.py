"""`status` with a day that was published under a mistyped future date."""

from datetime import date

import numpy as np
import pytest

from nightscore.context import Context
from nightscore.errors import PublishBlockedError
from nightscore.steps.score import score_day
from nightscore.steps.status import get_status
from operations.fixtures import offset_day, promote_new_version
from support import DAY, make_customers, write_days, write_parquet


def test_get_status_ignores_a_future_day_and_reports_it(make_project, tmp_path):
    future_day = date(2204, 3, 10)
    write_days(tmp_path, 2)
    write_parquet(tmp_path / f"features/date={future_day}", make_customers())
    write_parquet(tmp_path / f"features/date={DAY}", make_customers().assign(spend=np.nan))
    context = Context(make_project({}))
    promote_new_version(context.project, 1, offset_day(-1))
    score_day(context, "customers", offset_day(-1))
    with pytest.raises(PublishBlockedError):
        score_day(context, "customers", DAY)
    score_day(context, "customers", future_day)

    status = get_status(context)

    alerts = [(alert.kind, alert.date) for alert in status.alerts]
    assert alerts == [("blocked", DAY), ("warning", future_day)]
    [job] = status.jobs
    assert [day.date for day in job.last_days] == [offset_day(-1)]
    assert (job.gaps, job.days_behind) == ([], (status.due_date - offset_day(-1)).days)
