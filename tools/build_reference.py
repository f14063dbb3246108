"""Write docs/reference.md and its pages from the docstrings: `python -m tools.build_reference`."""

import inspect
import re
import textwrap
from pathlib import Path

from tools import public_api

DOCS = Path(__file__).resolve().parent.parent / "docs"
NOTICE = "<!-- Written from the docstrings by `python -m tools.build_reference`. -->"


def markdown(doc):
    """A docstring as Markdown: its examples fenced, and its `Args:` and the like as lists."""
    blocks = []
    for block in re.split(r"\n\n+", doc):
        title, _, body = block.partition("\n")
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif re.fullmatch(r"[A-Z]\w+:", title) and body.startswith(" "):
            items = [
                " ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(body))
            ]
            items = [re.sub(r"^([\w*, ]+):", r"`\1`:", item) for item in items]
            block = "\n".join([f"{title}\n", *(f"- {item}" for item in items)])
        elif block.startswith("    "):
            block = f"```text\n{textwrap.dedent(block)}\n```"
        blocks.append(block)
    return "\n\n".join(blocks)


def call(name, value, method=False):
    signature = public_api.signature(value, method)
    text = re.sub(r"<function ([\w.]+) at \w+>", r"\1", str(signature or ""))
    return name + re.sub(r" at 0x\w+", "", text)


def describe_class(name, cls, public):
    """A class with its members. Those that a public base class has are left to that class."""
    bases = [base for base in cls.__mro__[1:] if base in public]
    inherited = {member for base in bases for member in public_api.members(base)}
    if fields := public_api.fields(cls):
        yield f"Fields: {', '.join(f'`{field}`' for field in fields)}."
    if bases:
        yield f"Has the members of [`{bases[0].__name__}`]({public[bases[0]]})."
    for member, (_, value) in public_api.members(cls).items():
        if member in inherited and not (member in vars(cls) and value.__doc__):
            continue
        if member == "__matmul__" and not value.__doc__:
            continue
        title = (
            member if public_api.is_property(value) else call(member, getattr(cls, member), True)
        )
        yield f"### `{name}.{title}`"
        yield markdown(public_api.member_doc(cls, member))


def page(title, doc, objects, public):
    objects = {name: value for name, value in objects.items() if not name.startswith("_")}
    called = {name: value for name, value in objects.items() if callable(value)}
    yield from (NOTICE, f"# {title}", markdown(doc))
    yield " · ".join(f"[{name}](#{name.lower()})" for name in sorted(called, key=str.lower))
    if constants := [f"`{name}`" for name in objects if name not in called]:
        yield f"Constants: {', '.join(constants)}."
    for name, value in called.items():
        yield f"## {name}"
        if public_api.signature(value) is not None:
            yield f"```text\n{textwrap.fill(call(name, value), 100, subsequent_indent='    ')}\n```"
        yield markdown(inspect.getdoc(value).partition("Internal:")[0].strip())
        if inspect.isclass(value):
            yield from describe_class(name, value, public)


def write(path, blocks):
    path.write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")


def main():
    sections = list(public_api.sections())
    public = {
        value: f"{title}.md#{name.lower()}"
        for title, _, objects in sections
        for name, value in objects.items()
        if inspect.isclass(value)
    }
    (DOCS / "reference").mkdir(exist_ok=True)
    rows = ["| page | holds |", "|---|---|"]
    for title, doc, objects in sections:
        write(DOCS / "reference" / f"{title}.md", page(title, doc, objects, public))
        rows.append(f"| [{title}](reference/{title}.md) | {doc.splitlines()[0]} |")
    promise = (
        "These pages list the public interface. A later version may add to it, but will not remove "
        "from it or change a signature so that a call breaks. Everything else is internal. In the "
        "examples, `pk` is probkit and `np` is NumPy."
    )
    write(DOCS / "reference.md", [NOTICE, "# Reference", promise, "\n".join(rows)])


if __name__ == "__main__":
    main()
