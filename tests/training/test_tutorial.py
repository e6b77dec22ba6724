import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from nightscore.config.formats import ReadSettings
from nightscore.config.training import LogisticParams, SampleSettings, TrainingSettings
from support import REPOSITORY, make_customers


def test_tutorial_gives_an_audience_of_eligible_customers(
    tmp_path, monkeypatch, capsys, empty_store
):
    from nightscore.cli import app

    page = (REPOSITORY / "docs/tutorial.md").read_text()
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
        elif language == "yaml":
            Path(code.split()[1]).write_text(code)
        for command, *arguments in map(shlex.split, code.splitlines()) if language == "sh" else ():
            if command == "cd":
                monkeypatch.chdir(*arguments)
                Path(".nightscore").mkdir()
                shutil.copy(empty_store, ".nightscore")  # creating a store takes seconds
            else:
                assert not app(arguments, standalone_mode=False), capsys.readouterr()

    rows = pd.read_parquet("snapshots.parquet")
    rows = rows[rows.day == "2024-02-24"].merge(
        pd.read_parquet("scores/date=2024-02-24"), validate="1:1"
    )
    is_eligible = (rows.plan != "free") & (rows.tenure_days >= 30)
    calls = pd.read_csv("calls.csv")
    suppressed = pd.read_csv("do_not_contact.csv").customer_id
    candidates = rows[is_eligible & ~rows.customer_id.isin(suppressed)]
    assert len(rows) == 1000
    assert rows.lapse.notna().equals(is_eligible)
    assert rows.lapse_percentile.notna().equals(is_eligible)
    assert rows.upgrade.notna().equals(rows.plan == "free")
    assert len(calls) == pytest.approx(is_eligible.sum() / 10, abs=1)
    assert set(calls.customer_id) <= set(candidates.customer_id)
    assert list(calls.lapse) == pytest.approx(list(candidates.lapse.nlargest(len(calls))))
    assert 0 < calls.is_control.mean() < 0.4
    assert calls.reason_1.mode()[0] == "visits_30d"
    realized_aucs = re.findall(r"v1 on 2024-02-24: auc (\S+),", capsys.readouterr().out)
    assert [0.7 < float(auc) < 0.9 for auc in realized_aucs] == [True, True]
    assert Path("report.html").exists()


@pytest.mark.integration
def test_own_data_commands_run(tmp_path):
    page = (REPOSITORY / "docs/own-data.md").read_text()
    frame = make_customers(2000).eval("closing_fee = 25 * churned")
    frame = frame.assign(
        customer_id=frame.id.map("{:05}".format), churned=frame.churned.map({0: "No", 1: "Yes"})
    )
    header = re.search(r"```text\n(.*)", page)[1]
    frame[header.split(",")].to_csv(tmp_path / "customers.csv", index=False)
    script = "".join(
        code if language == "sh" else f"python - <<'END'\n{code}END\n"
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL)
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-exc", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "XDG_STATE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stdout + process.stderr
    assert "'closing_fee' alone predicts" in process.stdout
    for day in ("2024-03-10", "2024-03-11"):
        scores = pd.read_parquet(tmp_path / f"retention/scores/daily/date={day}")
        assert list(scores) == ["customer_id", "churn", "churn_version"]
        joined = frame.merge(scores, validate="1:1")
        assert len(joined) == len(frame)
        # Well above chance, and well below what the leaking column would give.
        assert 0.75 < ((joined.churn > 0.5) == (joined.churned == "Yes")).mean() < 0.9
    assert (tmp_path / "retention/churn.json").exists()


def test_settings_reference_lists_every_training_setting():
    page = "".join(
        (REPOSITORY / f"docs/{name}.md").read_text() for name in ("settings", "text-files")
    )
    settings_classes = (TrainingSettings, SampleSettings, ReadSettings, LogisticParams)
    names = [name for settings_class in settings_classes for name in settings_class.model_fields]
    assert [name for name in names if not re.search(rf"[`.]{name}`", page)] == []
