"""Turns docstrings into Markdown for the site.

Griffe's own NumPy parser takes `name : a few words` for a type, and a bare `>>>` for a quotation.
"""

import re
from textwrap import dedent

import griffe

SECTION = re.compile(r"^(Parameters|Attributes)\n-+\n(.*?)(?:\n\n|\Z)", re.M | re.S)
EXAMPLE = re.compile(r"^(>>> .*?)(?:\n\n|\Z)", re.M | re.S)


def definitions(section):
    entries = []
    for entry in re.split(r"\n(?=\S)", section[2]):
        first, _, rest = entry.partition("\n")
        names, _, brief = first.partition(" : ")
        meaning = ". ".join(filter(None, [brief, dedent(rest).replace("\n", " ")]))
        entries.append(f"`{names}`\n:   {meaning}\n\n")
    return "".join(entries)


class Markdown(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = SECTION.sub(definitions, obj.docstring.value).replace("Examples\n--------\n", "")
            # Left as it is, Markdown would take this for a heading of the page.
            text = text.replace("Returns\n-------\n", "**Returns.** ")
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\1\n```\n\n", text)
