"""Lets a test's later flags override its earlier ones, which the command itself refuses."""

from functools import cache

from typer.main import get_command

from cig_audit.cli import app


@cache
def _options(command):
    found = get_command(app).commands.get(command)
    return {flag: each for each in (found.params if found else ()) for flag in (*each.opts, *each.secondary_opts)}


def last_of_each(words):
    """Lists are left alone, and so are --index and --ids: to repeat those is to give shards."""
    options, groups = _options(words[0] if words else ""), []
    for word in words:
        previous = groups[-1] if groups else (None, [])
        awaits_value = previous[0] and not previous[0].is_flag and len(previous[1]) == 1 and "=" not in previous[1][0]
        if awaits_value and not word.startswith("--"):
            previous[1].append(word)
        else:
            groups.append((options.get(word.partition("=")[0]) if word.startswith("--") else None, [word]))
    last = {option: place for place, (option, _) in enumerate(groups)}
    kept = (
        group for place, (option, group) in enumerate(groups) if not option or option.multiple or last[option] == place
    )
    return [word for group in kept for word in group]
