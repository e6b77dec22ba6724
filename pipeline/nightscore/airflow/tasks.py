"""The DAGs' Python tasks. Airflow fills the parameters that name parts of its context."""

import logging
from datetime import date
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowSkipException

from nightscore.airflow.alerts import send_alert
from nightscore.airflow.runs import (
    ALL_JOBS,
    build_asset_event,
    get_run_date,
    get_scores_asset,
    is_backfill,
)
from nightscore.config.project import Project
from nightscore.errors import DataError
from nightscore.serialization import to_document

if TYPE_CHECKING:
    from nightscore.context import Context
    from nightscore.tables.manifest import Manifest

logger = logging.getLogger(__name__)
_MAX_UNMEASURED_DAYS_IN_ALERT = 3

XCom = dict[str, Any]


def train_challenger(project: Project, name: str, dag_run: Any) -> XCom:
    """Train the model `name` for the run's date, unless its cadence or history says not to."""
    if is_backfill(dag_run):
        raise AirflowSkipException("A backfill never trains.")
    from nightscore.steps.daily import get_skip_reason
    from nightscore.steps.train import train_model

    context = _create_context(project)
    day = get_run_date(project, dag_run)
    if reason := get_skip_reason(context, name, day):
        raise AirflowSkipException(f"Not training {name}: {reason}.")
    trained = train_model(context, name, day)
    logger.info("Trained %s v%d as of %s. Rows: %s", name, trained.version, day, trained.row_counts)
    for metric, value in trained.metrics.items():
        logger.info("Holdout %s: %.4f", metric, value)
    for note in trained.notes:
        logger.warning("%s", note)
    return to_document(trained) | {"page": context.registry.get_run_url(trained.run_id)}


def gate_challenger(project: Project, trained: XCom) -> XCom:
    """Run the gate on the version that `trained` describes."""
    return _promote_trained(project, trained, unattended=True)


def build_approval_request(decision: XCom) -> str:
    """Return the text that asks for approval, or skip if `decision` needs none."""
    if decision["outcome"] != "awaiting approval":
        raise AirflowSkipException(f"Nothing to approve: the version was {decision['outcome']}.")
    link = f"\n\n[The run in MLflow]({decision['page']})" if decision["page"] else ""
    return f"Version {decision['version']} passed the gate: {decision['reason']}.{link}"


def apply_approval(project: Project, trained: XCom, response: XCom) -> XCom:
    """Promote or decline the version that `trained` describes, as `response` says."""
    from nightscore.steps.promote import decline_version

    user = (response.get("responded_by_user") or {}).get("name")
    if response["chosen_options"] != ["Approve"]:
        decline_version(_create_context(project), trained["model"], trained["version"], user)
        raise AirflowSkipException(f"Version {trained['version']} was not approved.")
    return _promote_trained(project, trained, approver=user or "unknown")


def is_input_ready(project: Project, job: str, dag_run: Any) -> bool:
    """Return whether the input of `job` for the run's date is provably complete."""
    day = get_run_date(project, dag_run)
    logger.info("This run handles %s.", day)
    if is_backfill(dag_run):
        return True  # waiting does not bring a past day, and the plan reports a missing one
    if reason := _create_context(project).open_input(job).get_not_ready_reason(day):
        logger.info("Waiting. %s", reason)
    return reason is None


def pin_job_versions(project: Project, job: str, dag_run: Any, params: XCom) -> XCom:
    """Return the scoring plan of `job` for the run's date."""
    from nightscore.steps.plan import plan_day

    day = get_run_date(project, dag_run)
    if is_backfill(dag_run):
        return plan_backfill_days(project, {**params, "job": job, "from": str(day), "to": str(day)})
    plan = plan_day(_create_context(project), job, day)
    logger.info("%s", plan.days[0])
    return plan.model_dump(mode="json")


def monitor_job(project: Project, job: str, dag_run: Any, **airflow_context: Any) -> None:
    """Measure the realized accuracy of `job`, and send its alerts even if that fails."""
    if is_backfill(dag_run):
        raise AirflowSkipException("The next daily run measures the last days.")
    from nightscore.steps.alerts import collect_alerts
    from nightscore.steps.monitor import UnmeasuredResult, measure_accuracy

    context = _create_context(project)
    day = get_run_date(project, dag_run)
    unmeasured = []
    try:
        for result in measure_accuracy(context, job, day):
            logger.info("%s", result)
            if isinstance(result, UnmeasuredResult) and result.day:
                unmeasured.append(result)
    finally:
        # A block has failed its own task, which has sent an alert already.
        alerts = [alert for alert in collect_alerts(context, job, day) if alert.kind != "blocked"]
        if lines := [*map(str, [*alerts, *unmeasured[-_MAX_UNMEASURED_DAYS_IN_ALERT:]])]:
            send_alert(project, "\n".join(lines), {**airflow_context, "dag_run": dag_run})


def plan_backfill_days(project: Project, params: XCom) -> XCom:
    """Return the scoring plan for the backfill form's `params`, or skip if there is no work."""
    from nightscore.steps.backfill import plan_backfill

    plan = plan_backfill(
        _create_context(project),
        None if params["job"] == ALL_JOBS else params["job"],
        date.fromisoformat(params["from"]),
        date.fromisoformat(params["to"]),
        use=params["use"].replace(",", " ").split(),
        overwrite=params["overwrite"],
    )
    for day in plan.days:
        logger.info("%s", day)
    if params.get("dry_run"):
        raise AirflowSkipException("This is a dry run.")
    if not plan.pending_days:
        if errors := [day.error for day in plan.days if day.error]:
            raise DataError(errors[0])
        raise AirflowSkipException("Every day that has input is up to date.")
    return plan.model_dump(mode="json")


def announce_days(project: Project, plan: XCom | None, outlet_events: Any, outlets: Any) -> None:
    """Emit an asset event for each day that `plan` has published, even if other days failed."""
    manifests = read_published_manifests(project, plan) if plan else []
    if not manifests:
        raise AirflowSkipException("No day was published.")
    for manifest in manifests:
        asset = get_scores_asset(project, manifest["job"])
        outlet_events[outlets[0]].add(asset, build_asset_event(manifest))


def deliver_days(project: Project, plan: XCom | None) -> None:
    """Deliver each day that `plan` has published, even if other days failed."""
    from nightscore.steps.deliver import deliver_day

    manifests = read_published_manifests(project, plan) if plan else []
    manifests = [item for item in manifests if project.settings.jobs[item["job"]].deliver]
    if not manifests:
        raise AirflowSkipException("No day is due for delivery.")
    context = _create_context(project)
    for manifest in manifests:
        logger.info(
            "%s", deliver_day(context, manifest["job"], date.fromisoformat(manifest["date"]))
        )


def read_published_manifests(project: Project, plan_document: XCom) -> list[Manifest]:
    """Return the manifests of the days that the plan in `plan_document` has published."""
    from nightscore.steps.plan import ScoringPlan, read_plan_manifest

    context = _create_context(project)
    plan = ScoringPlan.model_validate(plan_document)
    manifests = (read_plan_manifest(context, plan, day) for day in plan.pending_days)
    return [manifest for manifest in manifests if manifest]


def _promote_trained(project: Project, trained: XCom, **options: Any) -> XCom:
    from nightscore.steps.promote import promote_version

    decision = promote_version(
        _create_context(project),
        trained["model"],
        version_number=trained["version"],
        day=date.fromisoformat(trained["date"]),
        **options,
    )
    logger.info("Version %d is %s: %s", decision.version, decision.outcome, decision.reason)
    return to_document(decision) | {"page": trained["page"]}


def _create_context(project: Project) -> Context:
    from nightscore.context import Context  # too slow to import while DAGs are parsed

    return Context(project)
