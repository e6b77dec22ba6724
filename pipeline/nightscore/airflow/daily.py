"""The daily DAG: a group of tasks for each model that retrains, and one for each job."""

from datetime import timedelta
from functools import partial
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.sdk import DAG, BaseOperator, CronTriggerTimetable, Param, TaskGroup, TriggerRule
from airflow.sdk.exceptions import AirflowSkipException

from nightscore.airflow import tasks
from nightscore.airflow.alerts import create_deadline, get_task_defaults
from nightscore.airflow.operators import LinkedStepOperator, SparkSubmitJob, StepOperator
from nightscore.airflow.runs import build_asset_event, create_backfill_params, get_scores_asset
from nightscore.config.project import Project


class ScoreDayOperator(SparkSubmitJob):
    """Scores the planned day, and describes it in the asset event."""

    def execute(self, context: Any) -> None:
        super().execute(context)
        manifests = tasks.read_published_manifests(self.project, self.options["plan"])
        if not manifests:
            raise AirflowSkipException("Another run has published this day meanwhile.")
        context["outlet_events"][self.outlets[0]].extra = build_asset_event(manifests[0])


class RecordedApprovalOperator(ApprovalOperator):
    """Skips nothing on a rejection, since the next task records that too."""

    def skip(self, *_: Any, **__: Any) -> None:
        pass


def build_daily_dag(project: Project) -> DAG:
    """Return the DAG `<schedule.name>_daily`."""
    schedule = project.settings.schedule
    day = Param(
        None,
        type=["null", "string"],
        format="date",
        title="Day",
        description="Default: the last complete day before the logical date.",
    )
    with DAG(
        f"{schedule.name}_daily",
        description="Train, export, promote, score and monitor the last complete day.",
        # A plain cron string means different things under different Airflow settings.
        schedule=CronTriggerTimetable(
            schedule.cron, timezone=schedule.timezone, run_immediately=True
        ),
        catchup=False,
        default_args=get_task_defaults(project),
        deadline=create_deadline(project),
        params={"date": day, **create_backfill_params("Only for backfills")},
        tags={"nightscore"},
    ) as dag:
        gates = {
            name: _add_model_tasks(project, name)
            for name, settings in project.models.items()
            if settings.retrain != "never"
        }
        scores = [
            _add_job_tasks(project, job, [gates[name] for name in settings.models if name in gates])
            for job, settings in project.settings.jobs.items()
        ]
        # Airflow takes a run's state from its last tasks, and some tasks run after a failed one.
        last_tasks = list({*dag.leaves, *gates.values(), *scores})
        last_tasks >> EmptyOperator(task_id="nothing_failed", trigger_rule=TriggerRule.NONE_FAILED)
    return dag


def _create_group(name: str, timeout: timedelta) -> TaskGroup:
    defaults: Any = {"execution_timeout": timeout}
    return TaskGroup(name, default_args=defaults)


def _add_model_tasks(project: Project, name: str) -> BaseOperator:
    """Return the task after which the champion for this run is known."""
    schedule = project.settings.schedule
    with _create_group(f"model_{name}", schedule.train_timeout):
        train = LinkedStepOperator(
            task_id="train", python_callable=partial(tasks.train_challenger, project, name)
        )
        convert = SparkSubmitJob(
            task_id="convert",
            project=project,
            script="convert.py",
            options={
                "model": name,
                "version": f"{{{{ ti.xcom_pull('{train.task_id}').version }}}}",
            },
        )
        gate = LinkedStepOperator(
            task_id="gate",
            python_callable=partial(tasks.gate_challenger, project),
            op_args=[train.output],
        )
        train >> convert >> gate
        if project.models[name].approval == "manual":
            ask = StepOperator(
                task_id="ask", python_callable=tasks.build_approval_request, op_args=[gate.output]
            )
            approve = RecordedApprovalOperator(
                task_id="approve",
                subject=f"Make the new version of {name} the champion?",
                body=ask.output,
                defaults=ApprovalOperator.REJECT,
                response_timeout=schedule.approval_timeout,
                execution_timeout=None,
            )
            LinkedStepOperator(
                task_id="promote",
                python_callable=partial(tasks.apply_approval, project),
                op_args=[train.output, approve.output],
            )
    return gate


def _add_job_tasks(project: Project, job: str, gates: list[BaseOperator]) -> BaseOperator:
    schedule = project.settings.schedule
    with _create_group(f"job_{job}", schedule.score_timeout):
        wait = PythonSensor(
            task_id="wait_for_input",
            python_callable=partial(tasks.is_input_ready, project, job),
            mode="reschedule",
            poke_interval=schedule.input_poll,
            timeout=schedule.input_timeout,
        )
        # A task of its own, so that a retry of the scoring keeps the versions.
        pin = StepOperator(
            task_id="pin_versions", python_callable=partial(tasks.pin_job_versions, project, job)
        )
        wait >> pin
        if gates:
            gates >> EmptyOperator(task_id="models_done", trigger_rule=TriggerRule.ALL_DONE) >> pin
        score = ScoreDayOperator(
            task_id="score",
            project=project,
            script="score.py",
            options={"plan": pin.output},
            outlets=[get_scores_asset(project, job)],
        )
        score >> StepOperator(
            task_id="monitor",
            python_callable=partial(tasks.monitor_job, project, job),
            trigger_rule=TriggerRule.ALL_DONE,
        )
        if project.settings.jobs[job].deliver:
            score >> StepOperator(
                task_id="deliver",
                python_callable=partial(tasks.deliver_days, project),
                op_args=[pin.output],
            )
    return score
