"""The HTML report: its verdict, its sections, and the escaping of user text."""

import base64
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from nightscore.context import Context
from nightscore.errors import PublishBlockedError
from nightscore.steps.promote import roll_back_champion
from nightscore.steps.report import write_report
from nightscore.steps.score import score_day
from operations.fixtures import offset_day, promote_new_version
from support import DAY, LINEAR, make_customers, run_command, write_days, write_parquet

MARKUP = '<img src=x onerror="alert(1)">'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text = ""
        self.tags = set()
        self.links = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_says_not_fine_when_nothing_is_published(make_project, tmp_path):
    result = json.loads(run_command(make_project({}), "report", "--date", DAY, "--json"))
    assert (result["verdict"], result["file"]) == ("not fine", str(tmp_path / "report.html"))
    assert "no scores are published" in Page(tmp_path / "report.html").text


def test_write_report_shows_verdict_and_sections_and_escapes_user_text(make_project, tmp_path):
    def make_day(seed):
        rows = make_customers(400, seed).rename(columns={"spend": MARKUP})
        return rows.assign(plan=rows.plan.replace("pro", f'">{MARKUP}'))

    write_days(tmp_path, 5, make=make_day)
    # A refit would train on the scored day, whose accuracy is then not measured.
    project = make_project({"churn": LINEAR | {"exports": [], "refit": False}})
    output_path = tmp_path / "report.html"
    for day in (offset_day(-2), offset_day(-1)):
        assert "labeled rows" in run_command(project, "run", "--date", day)
    promote_new_version(project, 1, DAY)
    roll_back_champion(Context(project), "churn", reason=f"<script>{MARKUP}")
    write_parquet(tmp_path / f"features/date={DAY}", make_day(0).assign(**{MARKUP: np.nan}))
    with pytest.raises(PublishBlockedError):
        score_day(Context(project), "customers", DAY)
    for path in [*tmp_path.glob("scores/*/*.parquet")]:
        path.unlink()
    for directory in ("features", "labelled"):
        shutil.rmtree(tmp_path / directory)

    assert write_report(Context(project), output_path, offset_day(-1)).verdict == "fine"
    assert f"{offset_day(-1)} is fine" in Page(output_path).text
    assert write_report(Context(project), output_path, DAY).verdict == "not fine"

    page = Page(output_path)
    assert f"{MARKUP!r} is null in all 400 rows" in page.text
    for text in ("Most drifted features", "Realized AUC", "Seconds of scoring", "1 blocked"):
        assert text in page.text
    assert re.search(rf"restored in a rollback by \w+: <script>{re.escape(MARKUP)}", page.text)
    assert not page.tags & {"script", "onerror", "link", "iframe"}
    assert [link.partition(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 3
    assert ">v1<" in base64.b64decode(page.links[0].partition(",")[2]).decode()
