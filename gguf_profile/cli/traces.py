"""Commands for other tools' traces."""

import click

COMMANDS: tuple[click.Command, ...] = ()
