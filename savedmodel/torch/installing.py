"""Puts verified values into a module, by the ways that its `ModuleLeaves` have chosen."""

import contextlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from formats import dlpack
from formats.devices.pytorch import wait_for_devices
from formats.dtypes import OBJECT, as_dtype, as_stored_type
from restore import TensorFuture, Tensors
from restore.frameworks import is_dtensor, overwrite, to_torch
from restore.interface import Catalogue, Leaf, Options, Policy, Report, Spec, match, open_catalogue, plan
from savedmodel.torch import dtensors, own_code, pending, sharing, undoing
from savedmodel.torch.garbage import is_garbage
from savedmodel.torch.leaves import ModuleLeaves, Weight, saved_tensors
from savedmodel.torch.names import own_name, plain_names

_Write = tuple[str, torch.Tensor, torch.Tensor]  # a name, a tensor of the model, and its new values


class Installation:
    """Values are by their leaves' names. Those to overwrite with, and those for own code, are on the host."""

    def __init__(self, leaves: ModuleLeaves, policy: Policy, options: Options) -> None:
        self._leaves, self._policy, self._options = leaves, policy, options
        self._own_weights = {id(each): weight for weight in leaves.own_weights for each in weight.tensors}

    def check(self, values: Mapping[str, Any]) -> None:
        """Raise if they differ where the model shares memory. This changes nothing."""
        if problems := _disagreements(self._overwrites(values)):
            report = Report(None, ())
            report.add_lines(problems)
            raise report.mismatch(self._policy.subject, "", is_brief=False)

    def _overwrites(self, values: Mapping[str, Any]) -> list[_Write]:
        weights = ((name, each) for name, each in self._leaves.weights.items() if each.is_overwritten)
        return [(name, weight.tensors[0], values[name]) for name, weight in weights if name in values]

    def undo_on_error(self, *, frees_devices: bool = False) -> contextlib.AbstractContextManager[None]:
        """Own code may refuse values when it has changed the model already. Nothing else can."""
        leaves = self._leaves
        if not leaves.runs_own_code:
            return contextlib.nullcontext()
        kept = sharing.kept_values(leaves.own_modules, self._own_weights)
        overwritten = [each.value for each in kept if each.is_own and sharing.is_plain(each.value)]
        overwritten += [each for weight in leaves.own_weights for each in weight.tensors]
        replaced: list[torch.Tensor] = []
        for weight in (*leaves.weights.values(), *leaves.unfilled):
            (overwritten if weight.is_overwritten else replaced).extend(weight.tensors)
        return undoing.undo_on_error(
            leaves.model.modules(),
            map(dtensors.local_part, overwritten),
            map(dtensors.local_part, replaced),
            frees_devices=frees_devices,
        )

    def install(self, values: Mapping[str, Any]) -> None:
        self.prepare()
        self.write(values)
        self.finish(values)

    def prepare(self) -> None:
        """Make the changes that need nothing from the checkpoint."""
        leaves = self._leaves
        weights = [*leaves.weights.values(), *leaves.own_weights, *leaves.unfilled]
        wait_for_devices(weight.tensors[0].device for weight in weights)
        torch.clear_autocast_cache()  # its casts of the old weights, for all threads
        for name, tensor in leaves.replacements.items():
            self.put(name, tensor)
        for name in leaves.untied:
            leaves.conventions(name).record_tie(name, None)
        for weight, computed in leaves.computed:
            self.replace(weight, computed.to(weight.device))
        for weight in (*leaves.own_weights, *leaves.unfilled):
            if weight.is_converted and not weight.tensors[0].is_meta:
                values = pending.memory_of(weight.tensors[0]).to(weight.device, weight.dtype)
                for tensor in weight.tensors:
                    pending.fill(tensor, values)

    def put(self, name: str, tensor: torch.Tensor) -> None:
        """Make it the model's parameter or buffer of that name."""
        owner, attribute = self._leaves.owner(name), name.rpartition(".")[2]
        (owner._parameters if attribute in owner._parameters else owner._buffers)[attribute] = tensor

    def write(self, values: Mapping[str, Any]) -> None:
        """Put in the weights that have values here."""
        writes = []
        for name, weight in self._leaves.weights.items():
            if name not in values:
                continue
            if weight.boxes is not None:
                self._give_memory(weight, values[name])
                writes += dtensors.writes(weight.tensors[0], values[name])
                torch.autograd.graph.increment_version(weight.tensors)
            elif not weight.is_overwritten or pending.arrival_of(weight.tensors[0]):
                self.replace(weight, values[name].to(weight.device))
            else:
                writes.append((weight.tensors[0], values[name]))
                torch.autograd.graph.increment_version(weight.tensors)
        overwrite(writes)

    @staticmethod
    def _give_memory(weight: Weight, result: Any = None) -> None:
        """If it has none."""
        first = weight.tensors[0]
        if first.is_meta and is_dtensor(first):
            dtensors.give_memory(weight.tensors, weight.dtype, weight.device, result)
        elif first.is_meta:
            memory = torch.empty_like(weight.outline, device=weight.device)
            for each in weight.tensors:
                pending.fill(each, memory)

    @staticmethod
    def replace(weight: Weight, values: torch.Tensor) -> None:
        had_values = not weight.tensors[0].is_meta
        for tensor in weight.tensors:
            pending.fill(tensor, values)
        if had_values:  # a backward pass that needs the old ones then raises
            torch.autograd.graph.increment_version(weight.tensors)

    def finish(self, values: Mapping[str, Any]) -> None:
        """Run own code, for which all the other weights must be in."""
        leaves = self._leaves
        dtensors.tell_fsdp(leaves.modules.values())
        if leaves.runs_own_code:
            self._run_own_code(values)
        for conventions in leaves.all_conventions:
            conventions.record_load()
        written = (each for each in leaves.weights.values() if each.is_overwritten)
        wait_for_devices(weight.device for weight in (*written, *leaves.own_weights, *leaves.unfilled))

    def _run_own_code(self, values: Mapping[str, Any]) -> None:
        leaves, model = self._leaves, self._leaves.model
        inputs = {leaf: names for leaf, names in leaves.own_inputs.items() if leaf in values}
        # A filled weight stands for itself, which PyTorch does not copy.
        state = {name: weight.tensors[0] for weight in leaves.weights.values() for name in weight.names}
        state |= {name: values[leaf] for leaf, names in inputs.items() for name in names}
        state_dict = OrderedDict((own_name(model, name), each) for name, each in state.items())
        state_dict._metadata = leaves.versions()  # type: ignore[attr-defined]
        tensors = (weight.tensors[0] for weight in (*leaves.weights.values(), *leaves.own_weights))
        with torch.inference_mode(any(pending.memory_of(each).is_inference() for each in tensors)):
            strict = not (self._policy.allow_missing or self._policy.allow_extra)
            watched = {id(module): module for _, module in leaves.own_modules}.values()
            outcome = own_code.run(model, state_dict, watched, self._receive, strict=strict)
        self._judge(state, outcome, self._overwrites(values))

    def _receive(self, key: str, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Give an empty tensor memory, and cast its values under the rules of every load."""
        if weight := self._own_weights.get(id(tensor)):
            self._give_memory(weight)
        values = self._cast(key, tensor, values)
        is_whole = is_dtensor(tensor) and not is_dtensor(values) and values.shape == tensor.shape
        return dtensors.like(tensor, values) if is_whole else values

    def _cast(self, key: str, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if values.dtype == tensor.dtype or not sharing.is_plain(values):
            return values
        name = self._leaves.prefix + key
        source = open_catalogue(Tensors({name: dlpack.to_host(values)}), self._options)
        found = match(source, [Leaf([name], as_stored_type(tensor.dtype))], self._policy)
        return to_torch(plan(found, self._options).start()[name].result()).view(tensor.dtype)

    def _judge(self, state: Mapping[str, Any], outcome: own_code.Outcome, writes: list[_Write]) -> None:
        """Match again, now that own code has shown which tensors it takes and which it lacks."""
        leaves, model, prefix = self._leaves, self._leaves.model, self._leaves.prefix
        given = dict(zip(plain_names(model, outcome.given), outcome.given.values(), strict=True))
        unexpected = dict.fromkeys(plain_names(model, outcome.unexpected))
        missing = [name for name in plain_names(model, outcome.missing) if not leaves.may_be_missing(name)]
        if own_code.overrides_load(model):  # which may leave out what its `state_dict` does
            missing = [name for name in missing if name in leaves.state]
        seen = unexpected | dict(state) | {name: values for name, (_, values) in given.items()}
        wanted = [Leaf([prefix + name]) for name in seen if name not in unexpected and name not in missing]
        wanted += [Leaf([prefix + name], made_from=[]) for name in missing]
        writes += [(prefix + name, *each) for name, each in given.items()]
        problems = [*_disagreements(writes), *self._left_empty()]
        catalogue = _catalogue({prefix + name: each for name, each in seen.items()})
        match(
            catalogue, wanted, self._policy, ignored=leaves.ignored, problems=problems, advice=leaves.advice
        )

    def _left_empty(self) -> list[str]:
        leaves, modules = self._leaves, self._leaves.own_modules
        saved = {id(each) for _, module in modules for each in saved_tensors(module)}
        problems = [
            f"{leaves.prefix + name!r} is empty in the model, and its own loading code did not fill it"
            for path, module in modules
            for name, tensor in (*module.named_parameters(path, False), *module.named_buffers(path, False))
            if id(tensor) in saved and (tensor.is_meta or is_garbage(module, tensor))
        ]
        return [*problems, *filter(None, map(leaves.emptiness, sharing.kept_values(modules, saved)))]


def _disagreements(writes: list[_Write]) -> list[str]:
    return [
        f"{' and '.join(map(repr, names))} share memory, but the checkpoint holds different values"
        for names in sharing.disagreements(writes)
    ]


def _catalogue(values: Mapping[str, Any]) -> Catalogue:
    """Of their dtypes and shapes only."""
    specs = {
        name: Spec(as_dtype(each.dtype), tuple(each.shape), 0)
        if sharing.is_plain(each)
        else Spec(OBJECT, (), 0)
        for name, each in values.items()
    }
    return open_catalogue(
        Tensors({name: TensorFuture(name, spec) for name, spec in specs.items()}), Options()
    )
