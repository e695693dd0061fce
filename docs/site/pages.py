"""MkDocs hooks: the pages that docs/ does not hold, so that those it does stay plain Markdown.

They are the files elsewhere in the repository that a page links to, and the reference.
"""

import logging
import posixpath
import re
from pathlib import Path
from pkgutil import resolve_name

import typer
from mkdocs.structure.files import File, InclusionLevel
from pygments.formatters import HtmlFormatter

import zsr_dask
from zsr_dask import embeddings
from zsr_dask.cli import app
from zsr_dask.data.features import Feature

ROOT = Path(__file__).parents[2]
TOP_PAGES = {"README.md": "index.md"} | {name: name for name in ["CHANGELOG.md", "CONTRIBUTING.md"]}
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#\s]+")
FETCH = re.compile(r'<(?:img|link|script)\b[^>]*(?:src|href)="((?:https?:)?//[^"]*)')
# The reference's heading for what each folder exports.
HEADINGS = {
    "data": "Data",
    "io": "Data",
    "models": "Models",
    "stations": "Models",
    "training": "Evaluation",
    "evaluation": "Evaluation",
    "analysis": "Assessment",
    "report": "Plots",
    "kernels": "Kernel",
    "embeddings": "Tools",
}
FOR_NEW_MODELS = {"Estimator", "Predictor", "Pass"}
# Users hold these but never make them, so they are not exported.
RETURNED = {
    zsr_dask: ["io.ingest.summary.IngestSummary"],
    embeddings: ["embeddings.permutations.PermutationResult", "embeddings.propagation.Beliefs"],
}


def on_files(files, config):
    def add(uri, content, inclusion=InclusionLevel.INCLUDED):
        files.append(File.generated(config, uri, content=content, inclusion=inclusion))

    pages = list(TOP_PAGES)
    for page in pages:
        add(site_path(page), read(page))
    written = [*pages, *(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
    linked = {resolve(page, link) for page in written for link in LINK.findall(read(page))}
    for path in sorted(linked.difference(pages)):
        if not path.startswith("docs/") and (ROOT / path).is_file():
            listing = f"# {path}\n\n````{Path(path).suffix[1:] or 'text'}\n{read(path)}````\n"
            add(site_path(path), listing, InclusionLevel.NOT_IN_NAV)
    for package in RETURNED:
        add(f"api/{package.__name__}.md", api_reference(package))
    add("api/command.md", command_reference())
    add("site/code.css", HtmlFormatter().get_style_defs(".highlight"))


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri
    if "/" in uri:
        return markdown
    source = {there: here for here, there in TOP_PAGES.items()}.get(uri, f"docs/{uri}")
    return LINK.sub(lambda link: site_path(resolve(source, link[0])), markdown)


def on_post_page(html, page, **_):
    for url in FETCH.findall(html):
        logging.getLogger("mkdocs").warning("%s loads %s from the network.", page.url, url)


def read(path):
    return (ROOT / path).read_text("utf-8")


def resolve(page, link):
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def site_path(path):
    """Where a file of the repository is in the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return TOP_PAGES.get(path, f"source/{path}.md")


def api_reference(package):
    sections = {heading: [] for heading in [*HEADINGS.values(), "Writing a model"]}
    for name in sorted(set(package.__all__) - {"embeddings"}, key=str.lower):
        module = getattr(package, name).__module__
        heading = "Writing a model" if name in FOR_NEW_MODELS else HEADINGS[module.split(".")[1]]
        sections[heading].append(f"{module}.{name}")
    sections["What they return"] = [f"zsr_dask.{path}" for path in RETURNED[package]]
    parts = [f"# {package.__name__}", package.__doc__]
    for heading, paths in sections.items():
        if paths:
            index = ", ".join(f"[`{path.rpartition('.')[2]}`][{path}]" for path in paths)
            parts += [f"## {heading}", index, *map(directive, paths)]
    return "\n\n".join(parts)


def directive(path):
    """It lists methods and properties. A feature's are for this package alone."""
    thing, members = resolve_name(path), set()
    if isinstance(thing, type) and not issubclass(thing, Feature):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("zsr_dask")]
        members = {
            name
            for base in ours
            for name, member in vars(base).items()
            if hasattr(member, "__get__") and not re.match(r"_|set_\w+_request", name)
        }
    return f"::: {path}\n    options:\n      members: {sorted(members)}"


def command_reference():
    group = typer.main.get_command(app)
    parts = ["# The zsr command", options(group)]
    for name, command in group.commands.items():
        usage = " ".join(command.collect_usage_pieces(typer.Context(command)))
        parts += [f"## zsr {name}", f"```text\nzsr {name} {usage}\n```", command.help]
        parts.append(options(command))
    return "\n\n".join(parts)


def options(command):
    rows = ["| Argument | Meaning | Default |", "|---|---|---|"]
    for one in command.params:
        names = ", ".join(f"`{name}`" for name in [*one.opts, *one.secondary_opts])
        default = "" if one.default is None or one.default is False else f"`{one.default}`"
        rows.append(f"| {names} | {one.help or ''} | {default} |")
    return "\n".join(rows)
