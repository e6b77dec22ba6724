"""The backfill DAG: a form for a range of days, which one Spark job scores."""

from functools import partial

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, AssetAlias, Param, TriggerRule

from nightscore.airflow import tasks
from nightscore.airflow.alerts import get_task_defaults
from nightscore.airflow.operators import SparkSubmitJob, StepOperator
from nightscore.airflow.runs import ALL_JOBS, create_backfill_params
from nightscore.config.project import Project


def build_backfill_dag(project: Project) -> DAG:
    """Return the DAG `<schedule.name>_backfill`, which only runs when triggered."""
    name = f"{project.settings.schedule.name}_backfill"
    params = {
        "from": Param(type="string", format="date", title="First day"),
        "to": Param(type="string", format="date", title="Last day"),
        "job": Param(
            ALL_JOBS, type="string", enum=[ALL_JOBS, *project.get_job_names()], title="Job"
        ),
        **create_backfill_params(),
        "dry_run": Param(
            False,
            type="boolean",
            title="Dry run",
            description="Only list the days, in the task log.",
        ),
    }
    with DAG(
        name,
        description="Score a range of past days. Never trains or promotes.",
        schedule=None,
        is_paused_upon_creation=False,
        max_active_runs=1,
        default_args=get_task_defaults(project),
        params=params,
        tags={"nightscore"},
    ) as dag:
        plan = StepOperator(
            task_id="plan", python_callable=partial(tasks.plan_backfill_days, project)
        )
        score = SparkSubmitJob(
            task_id="score", project=project, script="score.py", options={"plan": plan.output}
        )
        announce = StepOperator(
            task_id="announce",
            python_callable=partial(tasks.announce_days, project),
            op_args=[plan.output],
            # Through an alias, one task can give an asset several events.
            outlets=[AssetAlias(name)],
            trigger_rule=TriggerRule.ALL_DONE,
        )
        done = EmptyOperator(task_id="nothing_failed", trigger_rule=TriggerRule.NONE_FAILED)
        score >> announce >> done
        score >> done
        if any(job.deliver for job in project.settings.jobs.values()):
            deliver = StepOperator(
                task_id="deliver",
                python_callable=partial(tasks.deliver_days, project),
                op_args=[plan.output],
                trigger_rule=TriggerRule.ALL_DONE,
            )
            score >> deliver >> done
    return dag
