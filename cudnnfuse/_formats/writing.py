"""Writes manifests and files of tuned choices."""

from collections.abc import Iterable, Mapping

from .migration import VERSION


def as_toml(comment: str, name: str, rows: Iterable[Mapping[str, object]]) -> str:
    """A comment, the format's version, and one `[[name]]` table for each row."""
    import tomlkit  # only commands that save a file need it

    def inline(value: object) -> object:
        """Keeps a nested table on its key's line."""
        if isinstance(value, list):
            array = tomlkit.array()
            array.extend(map(inline, value))
            return array
        if not isinstance(value, dict):
            return value
        table = tomlkit.inline_table()
        table.update({key: inline(each) for key, each in value.items()})
        return table

    document = tomlkit.document()
    for line in comment.splitlines():
        document.add(tomlkit.comment(line))
    tables = [{key: inline(value) for key, value in row.items()} for row in rows]
    document.update({"version": VERSION, name: tables})
    return str(tomlkit.dumps(document))
