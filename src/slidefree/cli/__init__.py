"""The command line. Each command parses its arguments, calls the function of the same name, and prints."""

import gc
import sys

import typer

from slidefree import __version__
from slidefree.cli import analysis, data, images, models, nuclei, training
from slidefree.errors import InputError

app = typer.Typer(
    help="Pathology on fresh, unsectioned tissue.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (images, models, data, training, analysis, nuclei):
    app.add_typer(commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Options that come before the command."""


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # At the default of 700, collections take a second of importing transformers.
    try:
        app(arguments, prog_name="slidefree")
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
