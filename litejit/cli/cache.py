"""`litejit cache`."""

import click

from litejit.runtime import cache


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
def command(action: str) -> None:
    """Show or clear the cache of compiled models. LITEJIT_CACHE_DIR moves it."""
    sizes = cache.entries().values()
    if action == "clear":
        cache.clear()
    click.echo(f"folder   {cache.directory()}")
    click.echo(f"{('removed' if action == 'clear' else 'files'):9}{len(sizes)}")
    click.echo(f"size     {sum(sizes) / 2**20:,.1f} MiB of at most {cache.MAX_BYTES / 2**20:,.0f}")
