"""Advances one sequence through a transformers module and its cache, a step at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

KEPT_ROWS = 16  # logits kept from the end of the prompt, which may hold tokens that a grammar forced


class ModuleState:
    """The tensors, caches and counts that a module holds at one time. Some keep a sequence's state in themselves."""

    def __init__(self, module: torch.nn.Module) -> None:
        states = [state for part in module.modules() for state in (vars(part), part._buffers)]
        self._copies = [(state, dict(state)) for state in states]

    def restore(self) -> None:
        for attributes, copy in self._copies:
            for name in [name for name, value in attributes.items() if value is not copy.get(name)]:
                if not (_is_state(attributes[name]) or _is_state(copy.get(name))):
                    continue  # such as a flag that says that hooks are installed
                if name in copy:
                    attributes[name] = copy[name]
                else:
                    del attributes[name]
            attributes.update({name: copy[name] for name in copy.keys() - attributes.keys()})


def _is_state(value: object) -> bool:
    return isinstance(value, Tensor | Cache) or type(value) is int


class FallbackSequence:
    """One sequence's state. `generate` builds its cache, masks and positions, and the engine then runs the loop."""

    _module: Any
    _ids: Tensor
    _state: dict[str, Any]

    def __init__(self, module: Any, prompt: Sequence[int], inputs: Mapping[str, Any], every_row: bool = False) -> None:
        ids = torch.tensor([prompt], device=module.device)
        self.length = len(prompt)
        given = {"attention_mask": torch.ones_like(ids), "use_cache": True, **inputs}
        with torch.no_grad():
            module.generate(
                input_ids=ids, custom_generate=self._capture_state, max_new_tokens=1, pad_token_id=0, **given
            )
        narrowed = self._state.pop("logits_to_keep", None)
        if narrowed is not None and not every_row:
            self._state["logits_to_keep"] = KEPT_ROWS
        self.logits = self._run(None)  # [rows, vocabulary], for the last rows computed
        if narrowed is not None:
            self._state["logits_to_keep"] = narrowed

    def extend(self, tokens: Sequence[int]) -> None:
        """Runs the tokens one at a time, since some recurrent caches take no more."""
        rows = []
        for token in tokens:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], 1)
            rows.append(self._run(1)[-1])
        self.length += len(tokens)
        self.logits = torch.stack(rows)

    def _capture_state(
        self,
        module: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **state: Any,
    ) -> Tensor:
        self._module, self._ids, self._state = module, input_ids, state
        return input_ids

    @torch.no_grad()
    def _run(self, new: int | None) -> Tensor:
        module, state = self._module, self._state
        inputs = module.prepare_inputs_for_generation(
            self._ids, next_sequence_length=new if state["use_cache"] else None, is_first_iteration=new is None, **state
        )
        if "logits_to_keep" in inputs:  # some modules put their config's number in place of the one that they are given
            inputs["logits_to_keep"] = state.get("logits_to_keep", 0)
        outputs = module(**inputs, return_dict=True)
        self._state = module._update_model_kwargs_for_generation(outputs, state, is_encoder_decoder=False)
        logits: Tensor = outputs.logits[0]
        return logits
