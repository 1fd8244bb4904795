"""The models' side of a checkpoint: one name for each value, whatever wraps, shards or splits the model."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradkit.core import CheckpointError
from gradkit.core.internal import Team, local_tensor, unwrapped_key, wrapped_like
from gradkit.grad_buffers.internal import buffers_of, ddps_in
from gradkit.step.checkpoint.all_ranks import AllRanks
from gradkit.step.checkpoint.contents import Contents, Holders, on_host
from gradkit.step.checkpoint.index import SET_UP, Version
from gradkit.step.checkpoint.loadable import check_entry, check_not_expanded, plain_values
from gradkit.step.checkpoint.reader import Reader
from gradkit.step.shards.region import Region, plain_region, plain_shards, region_of
from gradkit.step.torch_private import buffers_followed_by, copied_to, has_own_loading
from gradkit.step.wording import first_few

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]

MODEL = "model."


class _Model(NamedTuple):
    label: str | None
    module: nn.Module
    state: dict[str, Any]  # its own state dict
    keys: dict[str, str]  # from the keys of that to the checkpoint's


class ModelState:
    """The values in the models' state dicts, by their keys in a checkpoint."""

    def __init__(self, ranks: AllRanks, models: Models) -> None:
        """All ranks make one together, since a plain shard's place depends on the others' sizes."""
        self._rank = ranks.rank
        self._plain_shards = ranks.combine(lambda: plain_shards(self._find_tensors(models)), list)

    def _find_tensors(self, models: Models) -> dict[str, Tensor]:
        self._models = _with_keys(models)
        self.first_module = self._models[0].module if self._models else None
        self.scopes = {f"{MODEL}{label}." for label in models} if isinstance(models, Mapping) else {MODEL}
        self.values = {key: model.state[own] for model in self._models for own, key in model.keys.items()}
        self.tensors = {key: value for key, value in self.values.items() if _is_cut_into_boxes(key, value)}
        self._keys_by_id: dict[int, list[str]] = {}
        for key, tensor in self.tensors.items():
            if nn.parameter.is_lazy(tensor) or local_tensor(tensor).is_meta:
                raise CheckpointError(f"{key} has no memory yet. Materialise the model first.")
            self._keys_by_id.setdefault(id(tensor), []).append(key)
        found = dict.fromkeys(buffers_of(p) for model in self._models for p in model.module.parameters())
        self._buffers = [buffers for buffers in found if buffers is not None]
        for buffers in self._buffers:
            buffers.weights.wait()
        return self.tensors

    @functools.cached_property
    def regions(self) -> dict[str, Region]:
        own = self._plain_shards[self._rank]
        return {
            key: plain_region(key, self._rank, self._plain_shards) if key in own else region_of(key, tensor)
            for key, tensor in self.tensors.items()
        }

    def keys_of(self, parameter: Tensor) -> list[str]:
        """A shared weight has several."""
        return self._keys_by_id.get(id(parameter), [])

    def save_into(self, contents: Contents) -> None:
        for model in self._models:
            for own, value in model.state.items():
                check_entry(model.module, own, value)
        leaders = self._leaders()
        for key, value in self.values.items():
            if key not in self.tensors:
                contents.add_object([key], value, key)
        for keys in self._keys_by_id.values():
            local = local_tensor(self.tensors[keys[0]])
            check_not_expanded(local, keys[0])
            holders = Holders(leader=leaders.get(id(self.tensors[keys[0]])))
            for region in dict.fromkeys(self.regions[key] for key in keys):
                contents.add_tensor([k for k in keys if self.regions[k] == region], local, region, holders)
        set_up = {
            "labels": {each.label: list(each.keys.values()) for each in self._models if each.label},
            "replicas": [sorted(buffers.reducing_team.members) for buffers in self._buffers],
        }
        contents.add_object([SET_UP], set_up, "The labels", later=True)

    @functools.cached_property
    def loads_in_place(self) -> bool:
        """Whether `load_state_dict` would do nothing but copy, and so cannot refuse."""
        modules = [module for model in self._models for module in model.module.modules()]
        own = {id(each) for m in self._models for each in (*m.module.parameters(), *m.module.buffers())}
        return not any(map(has_own_loading, modules)) and all(
            key in self.tensors and id(value) in own and type(local_tensor(value)) in (Tensor, nn.Parameter)
            for key, value in self.values.items()
        )

    def read(self, reader: Reader, device: str) -> dict[str, Any]:
        """What `install` takes. With "meta", its tensors are only checked."""
        if missing := [key for key in self.values if not reader.versions(key)]:
            raise CheckpointError(
                f"The checkpoint lacks {listed(missing)}. Load it into the model that saved it."
            )
        loaded = {key: self._read(reader, key, device) for key in self.values}
        for first, *others in self._keys_by_id.values():
            for other in others:
                if not self._are_equal(reader, first, other):
                    raise CheckpointError(
                        f"{first} and {other} are one tensor here, but differ in the checkpoint. Untie them."
                    )
                loaded[other] = loaded[first]
        return loaded

    def check_writable(self) -> None:
        for key, tensor in self.tensors.items():
            check_not_expanded(plain_values(local_tensor(tensor), key), key)

    def read_in_place(self, reader: Reader) -> dict[str, Tensor]:
        """Returns the model's own local tensors."""
        own = {key: local_tensor(tensor).detach() for key, tensor in self.tensors.items()}
        for key, *_ in self._keys_by_id.values():
            reader.read_into(key, self.regions[key], own[key], self._version(reader, key))
        return own

    def writable(self) -> contextlib.AbstractContextManager[object]:
        """A model that was built under inference_mode can only be written to there."""
        is_for_inference = any(local_tensor(tensor).is_inference() for tensor in self.tensors.values())
        return torch.inference_mode() if is_for_inference else contextlib.nullcontext()

    def snapshot(self) -> dict[str, Any]:
        tensors = {key: local_tensor(t).detach().to("cpu", copy=True) for key, t in self.tensors.items()}
        return tensors | {key: copied_to(v, None) for key, v in self.values.items() if key not in tensors}

    def install(self, loaded: Mapping[str, Any]) -> None:
        for model in self._models:
            state = copy.copy(model.state)  # keeps the module versions that torch attaches
            for own, key in model.keys.items():
                value = loaded[key]
                state[own] = wrapped_like(self.tensors[key], value) if key in self.tensors else value
            with self.writable():
                model.module.load_state_dict(state)

    def discard_gradients(self) -> None:
        for buffers in self._buffers:
            buffers.zero()
            buffers.clear_residuals_if(True)
        for model in self._models:
            model.module.zero_grad()

    def follow_first_rank(self) -> None:
        """Each rank has its own module buffers back, and its next forward must take the first one's again."""
        for buffers in self._buffers:
            buffers.module_buffers.after_settling(has_news=True, had_backward=False)
        for ddp in self._ddps():
            ddp.require_forward_param_sync = True

    def _ddps(self) -> list[Any]:
        return [ddp for model in self._models for ddp in ddps_in(model.module)]

    def _leaders(self) -> dict[int, int]:
        """By the id of a module buffer, the rank whose value the next forward would give this one."""
        followed = [(each.reducing_team, each.module_buffers.followed()) for each in self._buffers]
        for ddp in self._ddps():
            followed.append((Team.of(ddp.process_group), buffers_followed_by(ddp)))
        return {id(tensor): team.ranks[0] for team, tensors in followed for tensor in tensors}

    def _version(self, reader: Reader, key: str) -> Version:
        value = self.values[key]
        # Buffers such as a batch norm's differ between replicas as a matter of course. Weights must not.
        version = reader.version(key, self.regions.get(key), or_first=not isinstance(value, nn.Parameter))
        if version.ranks is not None and isinstance(value, nn.Parameter):
            _check_replicas(reader, key, value, version.ranks)
        return version

    def _read(self, reader: Reader, key: str, device: str) -> Any:
        value, version = self.values[key], self._version(reader, key)
        if key not in self.tensors:
            return reader.read_object(key, version)
        loaded = torch.empty(local_tensor(value).shape, dtype=value.dtype, device=device)
        return reader.read_into(key, self.regions[key], loaded, version)

    def _are_equal(self, reader: Reader, first: str, other: str) -> bool:
        places = [(self.regions[key], self._version(reader, key).chunks) for key in (first, other)]
        if places[0] == places[1]:
            return True
        return torch.equal(_bits(self._read(reader, first, "cpu")), _bits(self._read(reader, other, "cpu")))


def listed(names: Iterable[str]) -> str:
    return first_few(sorted(names))


def labelled(given: Any, kind: type, argument: str) -> list[tuple[str | None, Any]]:
    """One, a list or a dict of things, with the labels that only a dict gives them."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(None, each) for each in (given if isinstance(given, list | tuple) else [given])]
    for label, each in pairs:
        if not isinstance(each, kind):
            raise CheckpointError(
                f"{argument} takes one {kind.__name__}, or a list or dict of them, not {type(each).__name__}."
            )
        if isinstance(given, Mapping) and not (isinstance(label, str) and label and "/" not in label):
            raise CheckpointError(f"The keys of {argument} must be names with no '/', not {label!r}.")
    return pairs


def _with_keys(models: Models) -> list[_Model]:
    pairs = labelled(models, nn.Module, "model")
    states = [module.state_dict(keep_vars=True) for _, module in pairs]
    for by_position in (False, True):  # the models of a list share their names, unless those collide
        named, seen, collisions = [], dict[str, Any](), set()
        for position, ((label, module), state) in enumerate(zip(pairs, states, strict=True)):
            prefix = f"{MODEL}{label or position}." if label or by_position else MODEL
            keys = {own: prefix + unwrapped_key(module, own) for own in state}
            for own, key in keys.items():
                if seen.setdefault(key, state[own]) is not state[own]:
                    collisions.add(key)
            named.append(_Model(label, module, state, keys))
        if not collisions:
            return named
    raise CheckpointError(f"Different values would share the names {listed(collisions)}. Rename one of each.")


def _is_cut_into_boxes(key: str, value: object) -> bool:
    """Anything else is stored as an object."""
    if not isinstance(value, Tensor) or key.endswith("._extra_state"):
        return False
    return value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def _check_replicas(reader: Reader, key: str, parameter: Tensor, ranks: Sequence[int]) -> None:
    """Notices stages or experts that have changed places, where the buffers say who the replicas are."""
    buffers = buffers_of(parameter)
    if buffers is None or buffers.reducing_team.members <= set(ranks):
        return
    # Replicas that already differed when they were saved have not changed places.
    replicas = sorted(buffers.reducing_team.members)
    if not any(replicas in each["replicas"] for each in reader.set_ups(own=True)):
        raise CheckpointError(
            f"{key} is now replicated on {buffers.reducing_team}, which saved different values under "
            "that name. Arrange the ranks as they were, or load it before building the buffers."
        )


def _bits(tensor: Tensor) -> Tensor:
    return on_host(tensor).reshape(-1).view(torch.uint8)
