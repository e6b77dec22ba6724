"""The `import` command: registers a model that was trained elsewhere."""

from dataclasses import dataclass, replace
from pathlib import Path

from nightscore.config.parsing import check_name
from nightscore.config.project import Project
from nightscore.context import Context
from nightscore.conversion.importers.options import ImportOptions
from nightscore.dataset.sampling import sample_rows
from nightscore.errors import DataError, ModelError, SettingsError
from nightscore.model.baseline import Baseline
from nightscore.model.model import Model
from nightscore.model_refs import load_path
from nightscore.monitoring.baselines import build_baseline, get_baseline_sample_size
from nightscore.steps.training_data import get_default_run_date, open_dataset
from nightscore.tables.formats.derived import PopulationFormat
from nightscore.tables.readers import get_column_types, get_population_types, open_source
from nightscore.tables.source import prefix_errors


@dataclass(frozen=True)
class ImportResult:
    """A registered version. `source` is the absolute path that it was imported from."""

    model: str
    version: int
    task: str
    features: list[str]
    source: str


def import_model(
    context: Context, name: str, path: Path, options: ImportOptions, sample: str | None = None
) -> ImportResult:
    """Register the model at `path`, read with `options`, as the challenger of model `name`.

    `sample` is the location of a table from which to build the version's drift baseline.
    """
    try:
        check_name(name)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    project = context.project
    named_model = load_path(path, options)
    model = named_model.model
    model.check_levels_known()
    source = named_model.source
    if name in project.models and project.models[name].task != model.task:
        raise ModelError(
            f"{path} contains a {model.task} model, but the task of {name} is "
            f"{project.models[name].task}. Import it under another name, or change `task`."
        )
    if name in project.models and project.models[name].where is not None:
        dataset = open_dataset(context, name, get_default_run_date(project, name))
        model = replace(model, population=dataset.population)
    baseline = _build_sample_baseline(project, name, model, sample) if sample else None
    registry = context.registry
    with registry.start_run(name, f"{name} imported") as run_id:
        registry.log_run_data(run_id, {"task": model.task, "imported_from": source}, {})
        tags = {"nightscore.imported": source}
        version = registry.register_model(name, model, run_id, tags, baseline)
    return ImportResult(name, version.number, model.task, model.feature_names, source)


def _build_sample_baseline(project: Project, name: str, model: Model, location: str) -> Baseline:
    job = (project.get_model_jobs(name) or project.get_job_names())[0]
    read_settings = project.settings.jobs[job].read
    column_types = get_population_types([model]) | get_column_types(model.features)
    source = open_source(location, read_settings, column_types)
    if model.population:
        source = replace(source, format=PopulationFormat(source.format, model.population))
    table = sample_rows(source, model.feature_names, get_baseline_sample_size(model))
    if not len(table):
        raise DataError(
            f"{source.name} has no rows. Set --sample to rows that the model was trained on."
        )
    with prefix_errors(source.name):
        return build_baseline(replace(model, population=None), table)
