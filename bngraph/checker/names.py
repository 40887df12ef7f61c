"""Matches the names in the user's code to the rule's."""

import difflib
import re
from collections.abc import Collection, Mapping

from bngraph.errors import OptionError

# Each row has names for one thing, without underscores. Any of them finds any other.
_ALIASES = [
    row.split()
    for row in (
        "x input inputs inp data bottom bottomdata",
        "scale gamma scales weight weights w g affinescalingweight",
        "bias biases beta b shift offset affineshiftingbias",
        "y out output outputs result top topdata",
        "mean mu batchmean samplemean xmean",
        "var variance sigma2 sigmasq batchvar samplevar xvar",
        "invstd rstd istd invstddev rsigma invsigma stdinv rrms invrms rmsinv",
        "eps epsilon",
        "xhat xnorm xn xnormalized xnormalised xnormed normalizedx",
        "std sigma stddev rms",
        "runningmean movingmean runningmu",
        "runningvar runningvariance movingvar movingvariance",
        "residual res skip shortcut",
        "training train istraining istrain",
        "groups numgroups ngroups group G",
        "channels numchannels nchannels",
        "layout dataformat datalayout",
    )
]
_GRADIENT = re.compile(r"(?:grad|d|g)(.+)|(.+?)(?:grad|bar|diff|updates)")
_COTANGENTS = ("grad", "grads", "delta", "upstream", "upstreamgrad", "cotangent", "topdiff", "go")
_SAVED = re.compile(r"^(saved?|cached)")
_AMBIGUOUS = re.compile(r"(saved?)?(i|inv)var(iance)?|saved?var(iance)?|var(iance)?inv")
# For rules that do not name them. `std` has eps in it, as a saved one nearly always does.
DERIVED = {"x_hat": "(x - mean) * inv_std", "std": "1 / inv_std"}


def _bare(name: str) -> str:
    return name if name == "G" else name.replace("_", "").lower()


def _synonym(bare: str, known: Collection[str]) -> str | None:
    row = next((row for row in _ALIASES if bare in row), [bare])
    return next((name for wanted in (bare, *row) for name in known if _bare(name) == wanted), None)


def gradient_of(name: str, inputs: Collection[str]) -> str | None:
    """The input whose gradient `name` means: `dgamma`, `grad_weight` or just `scale`."""
    if name in inputs or (name[:1] == "d" and name[1:] in inputs):
        return name.removeprefix("d" * (name not in inputs))
    match = _GRADIENT.fullmatch(_bare(name))
    stems = [_bare(name), *([match[1] or match[2]] if match else [])]
    return next(filter(None, (_synonym(stem, inputs) for stem in stems)), None)


def is_cotangent(name: str) -> bool:
    bare = _bare(name)
    return bare in _COTANGENTS or (not _synonym(bare, ["y"]) and bool(gradient_of(name, ["y"])))


def is_cache(name: str) -> bool:
    return _bare(name) in ("cache", "ctx", "saved", "residuals", "res")


def meaning(name: str, known: Collection[str], cotangents: Collection[str]) -> str | None:
    """The known name that `name` means, if any. An ambiguous one raises."""
    bare = _bare(name)
    if name in known:
        return name
    if _AMBIGUOUS.fullmatch(bare) and "inv_std" in known:
        raise OptionError(
            f"which is meant by `{name}`? The name is ambiguous: Paddle and cuDNN use it for "
            f"1 / sqrt(var + eps). Say --bind {name}=inv_std, --bind {name}=var or "
            f'--bind "{name}=1 / (var + eps)"'
        )
    if found := _synonym(bare, known) or _synonym(_SAVED.sub("", bare), known):
        return found
    outputs = {cotangent[1:]: cotangent for cotangent in cotangents}
    if not _synonym(bare, outputs) and (output := gradient_of(name, outputs)):
        return outputs[output]
    return next(iter(cotangents)) if cotangents and is_cotangent(name) else None


def unknown_name(name: str, owner: str, known: Collection[str]) -> OptionError:
    close = difflib.get_close_matches(name, known, n=1)
    advice = f"say what it is with --bind {name}={close[0] if close else 'NAME'}"
    advice += f", or give its value with --set {name}=VALUE" * (owner != "the formula")
    if is_cache(name):
        advice = "name the forward that makes it with --forward FILE:NAME"
    return OptionError(f"{owner} uses `{name}`, which is none of {', '.join(known)}: {advice}")


def check_distinct(owner: str, meanings: Mapping[str, str], bound: Collection[str]) -> None:
    """Two names that were only guessed to mean one thing probably do not."""
    guessed = [name for name in meanings if name not in bound and meanings[name] != "None"]
    for position, name in enumerate(guessed):
        for other in guessed[:position]:
            if meanings[other] == meanings[name]:
                raise OptionError(
                    f"{owner} takes both `{other}` and `{name}`, and each would mean "
                    f"{meanings[name]}: say what they are with --bind"
                )
