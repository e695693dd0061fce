"""Errors and warnings in the words of a command.

The library's messages advise its keyword arguments, as in "Pass encoding='cp1252'". Here each
becomes the command's option or a line of its experiment file, or else is left out.
"""

import ast
import json
import re
import shlex
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

_QUOTED = r"""(?<!\w)'[^'\n]*'(?!\w)|"[^"\n]*"|`[^`\n]*`"""
_VALUE = rf"{_QUOTED}|\{{[^{{}}]*\}}|\[[^\[\]]*\]|\([^()]*\)|\.\.\.|-?\w+(?:\.\d+)?"
_KEYWORD = re.compile(rf"(?P<name>[a-z_]+)=(?P<value>{_VALUE})?(?![\w/\\=])")
# What is in quotes may be the user's own text, and so stays as it is.
_ADVICE = re.compile(
    rf"{_QUOTED}|(?P<option>--[a-z][a-z-]*)(?: \S+=\S*)?"
    rf"|(?P<call>[\w.]+)\((?P<arguments>[^()]*)\)|(?<![^\s(]){_KEYWORD.pattern}"
)
# Stands in for advice that the command cannot follow, until its clause is taken out.
_NO_WAY = "\0"


def in_words_of(message: str, parameters: Sequence[Any], settings: Collection[str] = ()) -> str:
    """A message as a command with these parameters and experiment `settings` should give it.

    >>> in_words_of("The fit failed. Use standardize=True, or pass rows=.", [], {"standardize"})
    'The fit failed. Use standardize = true.'
    """
    options = {
        spelling: parameter
        for parameter in parameters
        for spelling in (*parameter.opts, *parameter.secondary_opts)
        if spelling.startswith("--")
    }
    if (subject := re.match(r"\w+(?= must )", message)) and _option(subject[0]) in options:
        message = _option(subject[0]) + message[subject.end() :]
    first, *others = _split(message, r"(?<=[.?])\s+(?=[A-Z])")
    # The first sentence says what is wrong, so it is kept whatever it names.
    sentences = [_reworded(first, options, settings, keep=True)]
    sentences += [_possible(_reworded(text, options, settings, keep=False)) for text in others]
    # A message that gave both spellings would now say one thing twice.
    twice = r"(--[a-z][^,()\n]*?)(?:,? or \1(?![\w-])| \(\1(?: [^()]*)?\))"
    return re.sub(twice, r"\1", "".join(sentences))


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _split(text: str, boundary: str) -> list[str]:
    """The text cut before each boundary that is not inside quotes or brackets."""
    matches = re.finditer(rf"{_QUOTED}|\([^()]*\)|(?P<cut>{boundary})", text)
    cuts = [0, *(match.start() for match in matches if match["cut"]), len(text)]
    return [text[start:stop] for start, stop in pairwise(cuts)]


def _reworded(sentence: str, options: dict[str, Any], settings: Collection[str], keep: bool) -> str:
    def keyword(match: re.Match[str]) -> str:
        name, value = match["name"], _literal(match["value"])
        if _option(name) in options:
            return _typed(_option(name), options[_option(name)], value)
        if name in settings and value is not None:
            return f"{name} = {json.dumps(value, ensure_ascii=False)}"
        if name in settings or (keep and match["value"] is None):
            return name
        return match[0] if keep else _NO_WAY

    def advice(match: re.Match[str]) -> str:
        if match["name"]:
            return keyword(match)
        if keep:
            return match[0]
        if match["option"]:
            # Advice to run another command may name that one's options.
            return match[0] if match["option"] in options or "zsr " in sentence else _NO_WAY
        if keywords := [*_KEYWORD.finditer(match["arguments"] or "")]:
            # A method of the user's data shares its keywords with the command only by chance.
            return _NO_WAY if "." in match["call"] else " ".join(map(keyword, keywords))
        return match[0]

    return _ADVICE.sub(advice, sentence)


def _literal(text: str | None) -> Any:
    """The value that an example in a message spells, or None if it is only a placeholder."""
    try:
        return None if not text or "..." in text else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None


def _typed(option: str, parameter: Any, value: Any) -> str:
    """The option with this value, as it is typed in a shell."""
    if value is None or value is True:
        return option
    if value is False:
        return next(iter(parameter.secondary_opts), _NO_WAY)
    if isinstance(value, dict):
        value = [f"{key}={_joined(item)}" for key, item in value.items()]
    values = value if isinstance(value, list | tuple) else [value]
    words = [shlex.quote(str(item)) for item in values]
    return " ".join([option, *words] if parameter.nargs > 1 else [f"{option} {w}" for w in words])


def _joined(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join("" if item is None else str(item) for item in value)
    return {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def _possible(sentence: str) -> str:
    """The sentence without those of its alternatives that the command cannot follow."""
    if _NO_WAY not in sentence:
        return sentence
    opening = re.match(r"\s*((?:If|To|For) [^,\0]*, )?", sentence)
    assert opening
    clauses = _split(sentence[opening.end() :].rstrip("."), r", or (?!['\d])|; ")
    if not (text := "".join(clause for clause in clauses if _NO_WAY not in clause)):
        return ""
    text = re.sub(r"^(, or |; )", "", text)
    return f"{opening[0]}{text if opening[1] else text[0].upper() + text[1:]}."
