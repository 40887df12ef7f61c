"""What a rule's text tells, and no recording of it can."""

import re
from pathlib import Path

from bngraph.checker.paddle_rule.declarations import declarations
from bngraph.checker.paddle_rule.source import CppFunction
from bngraph.codegen.names import identifiers_in

# What can make two calls with the same arguments differ, or tell the recorder from Paddle.
_UNSEEN = re.compile(
    r"""\b(
      (?:s?rand\w*|[dlm]rand48|getenv|getpid|time|clock\w*|gettimeofday|[fp]open|system|sn?printf
        |mem(?:cpy|cmp|move|set)|malloc)(?=\s*\()
      | random_device | \w+_engine | mt19937\w* | chrono | i?fstream | cin | thread\w*(?=\s+\w)
      | FLAGS_\w+ | extern | asm | (?:reinterpret|bit|const)_cast | union | sizeof | typeid | catch
      | (?<=::)is_\w+(?=\s*<) | is_same\w* | mutable(?=\s+\w)
      | template\s*<\s*> | recorder | DescTensor
      | (?:void|char)\s*\*(?=\s*[)>]) | \w+\s*\#\#
    ) | (\*\s*\)\s*&)""",
    re.VERBOSE,
)
_STATIC = re.compile(r"\bstatic\b((?:<[^;=]*?>|[^;={(<])*)(?=([^;]*))")
_DEFINITION = re.compile(r"\([^;]*?\)[\w\s:<>&*-]*\{")
# Paddle's tensors have at most 9 dimensions.
_RANK = re.compile(r"(?<![\w.])(?<!full_scalar<T>\()(?<!VLOG\()([2-9])[uUlL]*(?![\w.])")


def unseen_input(function: CppFunction) -> str:
    """Why the rule may do otherwise in Paddle, or in a later call. Empty if it cannot."""
    if function.is_conditional:
        return "it has a preprocessor condition, of which one side is not compiled"
    for part in function.parts:
        if found := _UNSEEN.search(part.code):
            return f"it uses `{found[0]}`, whose effect is not followed"
        if part.kind == "variable" and not _is_constant(part.code.partition("=")[0]):
            return f"it uses the variable {min(part.names)}, which other code may change"
        if part.kind == "type" and re.match(r"template[^{]*\bstruct\s+\w+\s*<", part.code):
            return f"it specialises {min(part.names)}, which may tell the recorder from Paddle"
        if any(map(_keeps_state, _STATIC.finditer(part.code, 1))):
            return "it has a `static` variable, which keeps its value from one call to the next"
    return ""


def _is_constant(head: str) -> bool:
    return bool(re.search(r"\bconst(expr)?\b", head)) and not re.search(r"(?<!char)[*&]", head)


def _keeps_state(found: re.Match[str]) -> bool:
    head, rest = found.groups()
    if "constexpr" in head or _DEFINITION.match(rest):
        return False
    # Even a constant keeps what the first call's arguments made it.
    return not _is_constant(head) or bool(re.search(r"(?<![\w.])(?!M_)[A-Za-z_]", rest))


def named_ranks(function: CppFunction) -> set[int]:
    """A test on a rank is not followed, so the ranks on both sides of each constant are tried."""
    numbers = {int(each) for part in function.parts for each in _RANK.findall(part.code)}
    return numbers | {each + 1 for each in numbers if each < 9}


def tests_presence(function: CppFunction, name: str) -> bool:
    """Whether the body does more with an optional tensor than take its value."""
    return bool(re.search(rf"\b{name}\b(?!\s*(\.get\(\)|->))", function.body))


def uses_stand_ins(function: CppFunction) -> bool:
    """Whether it has bngraph's version of some helper of Paddle's, and not the checkout's."""
    helpers = declarations(Path(__file__).with_name("helpers.h").read_text())
    names = {
        name
        for e in helpers
        if e.kind != "macro"
        for name in e.names
        if "stand_in" not in e.namespaces
    }
    names -= {name for part in function.parts for name in part.names}
    return any(names & identifiers_in(part.code) for part in function.parts)
