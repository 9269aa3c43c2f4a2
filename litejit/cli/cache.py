"""`litejit cache`."""

import click

from litejit.runtime import cache


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
def command(action: str) -> None:
    """Show or clear the cache of compiled models. LITEJIT_CACHE_DIR moves it."""
    sizes, in_use = cache.entries(), {}
    if action == "clear":
        cache.clear()
        in_use = {path: sizes.pop(path) for path in cache.entries() if path in sizes}  # which Windows does not remove
    click.echo(f"folder   {cache.directory()}")
    click.echo(f"{('removed' if action == 'clear' else 'files'):9}{len(sizes)}")
    click.echo(f"size     {sum(sizes.values()) / 2**20:,.1f} MiB of at most {cache.MAX_BYTES / 2**20:,.0f}")
    if in_use:
        click.echo(f"kept     {len(in_use)} that a running program is using")
