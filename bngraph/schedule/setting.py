"""One mode of a rule at known shapes, strides and dtypes. No array is needed to make one."""

from collections.abc import Mapping
from functools import lru_cache

from bngraph.errors import ArrayError, ShapeError
from bngraph.graph.binding import bind
from bngraph.graph.definition import Options
from bngraph.graph.patterns import Pattern
from bngraph.graph.trace import Trace
from bngraph.schedule.arrays import (
    FLOATS,
    LABELS,
    Call,
    Form,
    Storage,
    StridedDim,
    contiguous,
    dense_like,
    dimensions_of,
    promoted,
    storage_of,
    stretched,
)
from bngraph.schedule.broadcasting import summed_back
from bngraph.schedule.passes import Passes
from bngraph.schedule.program import Program, full_sizes
from bngraph.schedule.thrift import Thrift, sums_to_redo

_DTYPES = {"mask": ("bool",), "label": LABELS}
# Positions and labels are compared as floats.
_MOST_POSITIONS = 1 << 24

passes_of = lru_cache(maxsize=256)(Passes)


class Setting:
    """`forms` has each input that is not `None`. All checks of shape and dtype are made here.

    A caller whose sizes are symbolic, or only a shard's, turns off `checked`: the rule's `require`.
    """

    def __init__(
        self,
        trace: Trace,
        options: Options,
        forms: Mapping[str, Form],
        checked: bool = True,
        thrift: Thrift | None = None,
    ) -> None:
        self.trace, self.forms = trace, forms
        declared = trace.signature.inputs
        for name, each in declared.items():
            if name in forms:
                _check_dtype(name, forms[name], _DTYPES.get(each.role, FLOATS))
            elif each.required or each is trace.signature.first:
                raise ArrayError(f"{name} is missing or None, but {trace.name} needs an array")
        shapes = {name: form.shape for name, form in forms.items()}
        self.binding = binding = bind(trace, options.layout, shapes, options.sizes)
        if checked:
            binding.check_requirements()
        absent, thrift = frozenset(declared.keys() - forms.keys()), thrift or Thrift()
        redone = sums_to_redo(trace, binding.sizes) if thrift.redoes_means else frozenset()
        self.passes = passes = passes_of(trace, absent, redone, thrift.keeps_outputs)

        self.patterns = {name: binding.pattern(node) for name, node in passes.given.items()}
        self.patterns |= {name: binding.pattern(node) for name, node in passes.saved.items()}
        for output, name in passes.output_names.items():
            pattern = binding.output_pattern(output)
            self.patterns[name] = self.patterns[trace.cotangents[output].attr] = pattern
        for source, name in passes.gradient_names.items():
            self.patterns[name] = self.patterns[source]

        floating = [name for name, form in forms.items() if form.dtype in FLOATS]
        self.full = full_sizes(node.axes for node in trace.nodes)
        large = full_sizes(trace.inputs[name].axes for name in floating)
        dtypes = [forms[name].dtype for name in floating if trace.inputs[name].axes in large]
        self.dtype = max(dtypes, key=FLOATS.index, default="float32")
        usual = forms[floating[0]].dtype if floating else self.dtype
        together = [forms[name].dtype for name in trace.signature.broadcasting]
        self.output_dtypes = dict.fromkeys(trace.outputs, promoted(together) if together else usual)
        for output, form in trace.forms.items():
            named = [*form.dtypes, *(forms[name].dtype for name in form.inputs if name in floating)]
            self.output_dtypes[output] = promoted(named or [self.output_dtypes[output]])
        # The arrays that may be smaller than their patterns, with their own shapes.
        self.own_shapes = {
            each: forms[name].shape
            for name in trace.signature.broadcasting
            for each in (name, passes.gradient_names[name])
        }

    def forward(
        self,
        forms: Mapping[str, Form],
        addresses: Mapping[str, int],
        saving: bool = True,
        pack: bool = True,
    ) -> Call:
        """`forms` has the inputs, and those floats that come as 0-d arrays."""
        program = self.passes.forward(frozenset(self.binding.live_updates), saving)
        model = self._storage(next(iter(self.forms)), self.forms)
        results, dtypes = (
            {},
            {self.passes.output_names[y]: d for y, d in self.output_dtypes.items()},
        )
        for result in program.results:
            if result.name in program.given:
                continue
            if result.name in dtypes:
                dtype = dtypes[result.name]
            elif result.node.boolean:
                dtype = "bool"
            else:
                # Statistics are small, and one float32 cannot hold a large mean well enough.
                narrow = result.axes in self.full and self.dtype != "float64"
                dtype = "float32" if narrow else "float64"
            results[result.name] = self._dense(model, result.name, dtype)
        packable = frozenset(
            name for name, form in results.items() if pack and form.dtype == "bool"
        )
        storage = self._all_storage(program, {**forms, **results}, addresses)
        return Call(
            program,
            self.binding.lengths,
            storage,
            results,
            self.dtype,
            packable,
            tuple(self.trace.short_axes),
        )

    def backward(
        self,
        wrt: tuple[str, ...],
        forms: Mapping[str, Form],
        addresses: Mapping[str, int],
        packed: Mapping[str, Storage],
    ) -> Call:
        """`forms` has the saved arrays, the cotangents and the totals that are added to."""
        for name, form in forms.items():
            if name not in packed:
                self._check_array(name, form)
        added = [source for source in wrt if self.passes.gradient_names[source] in forms]
        # An output with no elements sends nothing back, however undefined its statistics are.
        silent = [
            output
            for output, node in self.trace.cotangents.items()
            if node.attr not in forms or not all(forms[node.attr].shape)
        ]
        program = self.passes.backward(wrt, frozenset(added), frozenset(silent))
        written = {result.name for result in program.results} - program.given.keys()
        summed = {name: dims for name in self.own_shapes if (dims := self._broadcast_dims(name))}
        results = {
            name: contiguous(self.forms[source].shape, self.forms[source].dtype)
            if name in summed
            else self._dense(self._storage(source, self.forms), name, self.forms[source].dtype)
            for source, name in self.passes.gradient_names.items()
            if name in written
        }
        unpacked = {name: form for name, form in forms.items() if name not in packed}
        storage = self._all_storage(program, unpacked | results, addresses) | dict(packed)
        short_axes = tuple(self.trace.short_axes)
        call = Call(
            program, self.binding.lengths, storage, results, self.dtype, short_axes=short_axes
        )
        summed = {each.name: summed[each.name] for each in program.results if each.name in summed}
        return summed_back(call, summed) if summed else call

    def _broadcast_dims(self, name: str) -> tuple[StridedDim, ...]:
        pattern, own = self.patterns[name], self.own_shapes[name]
        held, shape = dimensions_of(pattern, self.binding.lengths), self.binding.shape(pattern)
        padded = [*[None] * (len(shape) - len(own)), *own]
        lengths = zip(held, padded, shape, strict=True)
        return tuple(dim for dims, length, whole in lengths if length != whole for dim in dims)

    def _check_array(self, name: str, form: Form) -> None:
        saved = self.passes.saved.get(name)
        sources = {target: source for source, target in self.passes.gradient_names.items()}
        shown = f"add_to[{sources[name]!r}]" if name in sources else name
        declared = self.trace.signature.inputs.get(name)
        role = declared.role if declared else "mask" if saved and saved.boolean else "data"
        _check_dtype(shown, form, _DTYPES.get(role, FLOATS))
        pattern: Pattern = self.patterns[name]
        expected = self.own_shapes.get(name, self.binding.shape(pattern))
        if form.shape != expected:
            raise ShapeError(
                f"{shown} has shape {form.shape}, but its axes '{pattern}' had shape {expected} in "
                "the forward: pass an array of that shape"
            )

    def _storage(self, name: str, forms: Mapping[str, Form], address: int = 0) -> Storage:
        form, pattern = forms[name], self.patterns[name]
        if name in self.own_shapes:
            form = stretched(form, self.binding.shape(pattern))
        return storage_of(form, pattern, self.binding.lengths, address)

    def _all_storage(
        self, program: Program, forms: Mapping[str, Form], addresses: Mapping[str, int]
    ) -> dict[str, Storage]:
        used = {*program.given, *(result.name for result in program.results)}
        storage = {n: self._storage(n, forms, addresses.get(n, 0)) for n in forms if n in used}
        for name, node in program.given.items():
            if node.op == "position":
                if self.binding.sizes[node.attr] > _MOST_POSITIONS:
                    raise ShapeError(f"positions along {node.attr!r} go up to {_MOST_POSITIONS:,}")
                storage[name] = Storage("float32", {(node.attr, 0): 1})
        return storage

    def _dense(self, model: Storage, name: str, dtype: str) -> Form:
        return dense_like(model, self.patterns[name], self.binding.lengths, dtype)


def _check_dtype(name: str, form: Form, allowed: tuple[str, ...]) -> None:
    if form.dtype not in allowed:
        raise ArrayError(f"{name} has dtype {form.dtype}: convert it to {' or '.join(allowed)}")
