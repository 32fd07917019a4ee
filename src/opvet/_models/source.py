"""`--source`: the model that another was made from, loaded so that both run on the same inputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from .._dialects import Model
from .._dialects.loading import Arrays, DoesNotRun, DriverOptions, InputForm, ModelKind, ModelSource, Recorded
from .._errors import UsageError
from .._program import dtypes, edits
from . import load
from .calls import Dims, each_call, with_calls
from .files import check_pretrained, check_readable, read_inputs
from .kinds import kind_of


@dataclass(frozen=True, eq=False)
class Source:
    """What a deployed model was made from."""

    origin: ModelSource
    opened: Any  # the `OpenedModel`, if it is PyTorch's
    names: Mapping[str, str]  # the source's name for each input of the deployed model
    inputs: Mapping[str, np.ndarray]  # those of the deployed model, by its names
    failure: str = ""  # why the deployed model does not run on them, if it does not

    @property
    def label(self) -> str:
        return self.origin.model.name if isinstance(self.origin.model, Path) else "the source"

    @cached_property
    def model(self) -> Model:
        """The source in its own dialect, on the deployed model's inputs. Raises UsageError."""
        return self.on(self.inputs)

    def on(self, inputs: Mapping[str, np.ndarray]) -> Model:
        """The same on other inputs, given by the deployed model's names. Raises UsageError."""
        arrays = Arrays({self.names[name]: values for name, values in inputs.items() if name in self.names})
        if self.opened is None:
            from .._dialects.onnx.loading import load_file

            return load_file(replace(self.origin, inputs=arrays))
        from .._dialects.aten.loading import record_on

        return record_on(self.opened, arrays)


def load_with_source(
    model: Any,
    source: Any,
    inputs: Any,
    dims: Dims,
    seed: int,
    dialect: str | Callable[[], str],
    driver: DriverOptions | None = None,
) -> tuple[Model, Source | None]:
    """As `load`, and the source too. A PyTorch model that opvet exports is its own. Raises UsageError."""
    first, *later = each_call(inputs, dims)
    if later and source is not None:
        load_one = partial(load_with_source, model, source, seed=seed, dialect=dialect, driver=driver)
        loaded, made_from = load_one(*first)
        return with_calls(loaded, later, lambda *call: load_one(*call)[0]), made_from
    if source is None:
        try:
            loaded, failure = load(model, inputs, dims, seed, dialect, driver), ""
        except DoesNotRun as error:
            loaded, failure = error.model, str(error)
            if loaded.opened is None:
                raise
        if loaded.opened is None or isinstance(loaded, Recorded):
            return loaded, None
        origin = ModelSource(ModelKind.PYTORCH, loaded.opened.path, None, {}, seed, DriverOptions())
        values = inputs_of(loaded)
        return loaded, Source(origin, loaded.opened, {name: name for name in values}, values, failure)

    if isinstance(inputs, str | os.PathLike):
        inputs = read_inputs(Path(inputs).expanduser())
    origin = _origin(source, inputs, seed)
    opened, own, forms = None, {}, _declared(origin.model)
    if origin.kind is ModelKind.PYTORCH:
        from .._dialects.aten.loading import arrays_of, called_on, open_model

        opened = open_model(origin, makes_inputs=False)
        own = arrays_of(opened)
        forms = _forms(own)
    takes = _declared(model)
    if inputs is not None and not isinstance(inputs, Mapping) and own:
        inputs = None  # the source has taken them
    resized = bool(dims or (driver and driver.shapes))
    given = inputs if inputs is not None or resized else own or None
    if takes is None and given is own:
        given = Arrays(own)
        given.ordered = True
    elif takes and forms and isinstance(given, Mapping) and set(given) <= {form.name for form in forms}:
        given = Arrays({name: given[its] for name, its in _paired(takes, forms).items() if its in given})
    try:
        loaded, failure = load(model, given, dims, seed, dialect, driver), ""
    except DoesNotRun as error:
        loaded, failure = error.model, str(error)
    values = inputs_of(loaded)
    if opened and not own:  # it defines no inputs, so it gets the deployed model's
        arrays = Arrays(values)
        arrays.ordered = True
        opened = called_on(opened, arrays)
        forms = _forms(arrays_of(opened))
    names = _paired(_forms(values), forms or ())
    made_from = Source(origin, opened, names, values, failure)
    if lacking := [name for name in values if name not in names]:
        known = ", ".join(form.name for form in forms or ()) or "none"
        raise UsageError(
            f"The model's input {lacking[0]!r} matches no input of {made_from.label}, which takes: {known}. "
            "Give as --source the model that this one was made from."
        )
    made_from.model  # noqa: B018  (a source that does not run is bad input, to be said at once)
    return loaded, made_from


def inputs_of(model: Model) -> dict[str, np.ndarray]:
    """The values that a model was loaded on, by the names of its inputs."""
    return {name: tensor.values for name, tensor in model.program.inputs.items() if not tensor.constant}


def arrays_given(model: Model) -> dict[str, np.ndarray]:
    """As `inputs_of`, but under the names by which `--inputs` gives them."""
    if not isinstance(model, Recorded):
        return inputs_of(model)
    from .._dialects.aten.loading import arrays_of

    return arrays_of(model.opened)


def on_inputs(model: Model, inputs: Mapping[str, np.ndarray]) -> Model:
    """A deployed model on other inputs, for the reference to run. Raises UsageError."""
    if isinstance(model, Recorded):
        from .._dialects.aten.loading import record_on

        return record_on(model.opened, Arrays(inputs))
    given = model.program.inputs
    changed = {name: replace(given[name], shape=x.shape, data=x) for name, x in inputs.items()}
    return Model(edits.with_inputs(model.program, changed))


def dynamic_axes(model: Model) -> dict[str, tuple[int, ...]]:
    """The axes of each input whose extents a deployed model leaves open."""
    declared = model.opened.dynamic_axes if isinstance(model, Recorded) and model.opened else {}
    inputs = model.program.inputs.items()
    return {name: declared.get(name, tensor.dynamic) for name, tensor in inputs if not tensor.constant}


def _origin(source: Any, inputs: Any, seed: int) -> ModelSource:
    kind = ModelKind.PYTORCH
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        check_pretrained(source := Path(os.path.abspath(Path(source).expanduser())))
    elif isinstance(source, str | os.PathLike):
        source = Path(os.path.abspath(Path(source).expanduser()))
        check_readable(source, "source")
        kind = kind_of(source)
        if source.suffix.lower() not in (".py", ".pt2", ".onnx") or kind is ModelKind.MIGRAPHX:
            raise UsageError(
                f"--source {source.name} is no kind of source that opvet reads. Give a .py file that defines "
                "`model` and `inputs`, a .pt2 file, or an .onnx file."
            )
    elif not callable(source):
        raise UsageError(f"The source is a {type(source).__name__}. Give a path, an nn.Module or a function.")
    # Arrays by name may have the deployed model's names, so the source gets them through that.
    return ModelSource(
        kind, source, None if isinstance(inputs, Mapping) else inputs, {}, seed, DriverOptions()
    )


def _declared(model: Any) -> Sequence[InputForm] | None:
    """The inputs that an .onnx file needs. None for any other model."""
    if not isinstance(model, str | os.PathLike) or Path(model).suffix.lower() != ".onnx":
        return None
    from .._dialects.onnx.loading import input_forms

    check_readable(path := Path(model).expanduser(), "model")
    return input_forms(path)


def _forms(arrays: Mapping[str, np.ndarray]) -> list[InputForm]:
    return [InputForm(name, dtypes.name_of(values.dtype), values.ndim) for name, values in arrays.items()]


def _paired(takes: Sequence[InputForm], offered: Sequence[InputForm]) -> dict[str, str]:
    """The offered input for each that is taken: that of its name, else the next in order.

    Exporters drop the inputs that a model does not use, so a spare one is skipped if it is of another kind.
    """
    pairs = {form.name: form.name for form in takes if any(form.name == each.name for each in offered)}
    left = [form for form in takes if form.name not in pairs]
    spare = [form for form in offered if form.name not in pairs]
    for done, form in enumerate(left):
        while len(spare) > len(left) - done and not form.resembles(spare[0]):
            del spare[0]
        if spare:
            pairs[form.name] = spare.pop(0).name
    return pairs
