"""Users' names and text, made safe to put in source code."""

import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable

from bngraph.graph.trace import unused_name


def ascii_identifier(name: str) -> str:
    """Accents are dropped, Greek letters spelled out, and other letters given by code point."""
    letters = [
        each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each)
    ]
    spelled = "".join(map(_spell, letters))
    if spelled != name:
        spelled = re.sub("_+", "_", spelled).rstrip("_")
    # A leading underscore marks the emitted code's own helpers.
    spelled = spelled.lstrip("_")
    return spelled if spelled[:1].isalpha() else f"value{spelled}"


def _spell(letter: str) -> str:
    if letter.isascii():
        return letter if letter.isalnum() else "_"
    words = unicodedata.name(letter, "").lower().split()
    if words[:1] == ["greek"] and words[-1].isalpha():
        return f"_{words[-1].replace('lamda', 'lambda')}_"
    return f"_u{ord(letter):04x}_"


def ascii_text(text: str) -> str:
    """One line of printable ASCII, with escapes for the rest."""
    return "".join(
        letter if " " <= letter <= "~" else letter.encode("unicode_escape").decode()
        for letter in " ".join(text.split())
    )


def paragraph(text: str, width: int, hanging: str = "") -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent=hanging, break_on_hyphens=False)


def prose(paragraphs: Iterable[str | list[str]], width: int) -> list[str]:
    """Paragraphs with blank lines between them. Text is wrapped, and lists of lines are kept."""
    blocks = (paragraph(p, width) if isinstance(p, str) else p for p in paragraphs if p)
    return [line for block in blocks for line in ("", *block)][1:]


def listing(words: Iterable[str], conjunction: str = "and") -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


def axis_word(axis: str) -> str:
    return "rest" if axis == "..." else ascii_identifier(axis.removeprefix("*"))


def identifiers_in(code: str) -> set[str]:
    """The variables that a piece of Python or C++ may read."""
    return set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", re.sub(r'"(?:\\.|[^"\\])*"', "", code)))


class Namer:
    """Hands out identifiers that clash neither with each other nor with the target's own."""

    def __init__(
        self,
        reserved: Iterable[str],
        spell: Callable[[str], str] = ascii_identifier,
        suffix: str = "_",
    ) -> None:
        self.reserved = frozenset(reserved)
        self.taken: set[str] = set()
        self._spell, self._suffix = spell, suffix
        self._given: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        """The identifier for one of the rule's names: the same one each time."""
        if name not in self._given:
            self._given[name] = self.fresh(name)
        return self._given[name]

    def forget(self, name: str) -> str:
        """Returns a name's identifier, which stays taken. The name will get another."""
        return self._given.pop(name)

    def fresh(self, wanted: str) -> str:
        name = self._spell(wanted)
        if name in self.reserved:
            name += self._suffix
        if name in self.taken or name in self.reserved:
            name = unused_name(name.rstrip("_"), self.taken | self.reserved)
        self.taken.add(name)
        return name

    def claim(self, names: Iterable[str]) -> None:
        """Names that can stay as they are get the first choice."""
        for name in sorted(
            names, key=lambda name: self._spell(name) != name or name in self.reserved
        ):
            self[name]

    def scope(self, also_reserved: Iterable[str] = ()) -> "Namer":
        """A namer for one function, whose choices do not affect this one."""
        inner = Namer(self.reserved | set(also_reserved), self._spell, self._suffix)
        inner.taken, inner._given = set(self.taken), dict(self._given)
        return inner
