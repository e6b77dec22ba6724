"""Commands that move models to and from other tools."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nightscore.cli import formatting
from nightscore.cli.common import open_context, print_result, start_log
from nightscore.cli.options import AsJson, ModelName, Profile, Verbose, add_import_options

if TYPE_CHECKING:
    from nightscore.conversion.importers.options import ImportOptions

app = typer.Typer()


@app.command("import")
@add_import_options
def import_(
    model: ModelName,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A model file, or an MLflow or Spark directory.")
    ],
    sample: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Rows that it was trained on, as the drift baseline."),
    ] = None,
    *,
    options: ImportOptions,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Register a model that was trained elsewhere, as the challenger."""
    context = open_context(verbose)
    from nightscore.steps.importing import import_model

    result = import_model(context, model, file, options, sample)
    # Without a model file there is no labeled data, so the gate cannot evaluate the version.
    force = "" if model in context.project.models else " --force"
    text = (
        f"{model}: imported version {result.version} as the challenger; {result.task}, "
        f"{len(result.features)} features\n  Next: nightscore promote {model}{force}"
    )
    print_result(result, text, as_json)


@app.command()
@add_import_options
def convert(
    ref: Annotated[str, typer.Argument(metavar="REF", help="A registered model, or a path.")],
    target: Annotated[
        str, typer.Option("--to", metavar="TARGET", help="spark-ml, xgboost-spark or xgboost4j.")
    ],
    output: Annotated[str, typer.Option("--out", metavar="DIR", help="The directory to write.")],
    generation: Annotated[
        str | None, typer.Option(metavar="3|2.1|1.7", help="The XGBoost4J release. Default: 3.")
    ] = None,
    bare: Annotated[
        bool, typer.Option("--bare", help="Write only the model stage, for your own assembler.")
    ] = False,
    prefix: Annotated[str | None, typer.Option(help="A prefix for the output columns.")] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Load it with the real loader, and compare scores.")
    ] = False,
    jars: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="A jar or directory for verifying xgboost4j. Repeatable."
        ),
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The Python whose PySpark verifies it.")
    ] = None,
    java: Annotated[
        str | None, typer.Option(metavar="PATH", help="The Java, or its home, that verifies it.")
    ] = None,
    *,
    options: ImportOptions,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Export a model as a Spark PipelineModel that needs no nightscore."""
    start_log(verbose)
    from nightscore.config.exports import build_export
    from nightscore.model_refs import resolve_models
    from nightscore.steps.convert import convert_model

    export = build_export(
        target, generation=generation, prefix=prefix, jars=jars, python=python, java=java
    )
    [named] = resolve_models([ref], options=options)
    result = convert_model(named.model, export, output, bare=bare, verify=verify)
    print_result(result, formatting.format_convert_result(result), as_json)
