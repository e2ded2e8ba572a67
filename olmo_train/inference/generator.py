"""Continues prompts with a trained model."""

import os
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from olmo_train.base.errors import UserError, require
from olmo_train.base.torch_private import synchronise_before_reading_back
from olmo_train.checkpoint.state import Weights
from olmo_train.data.chat.template import ChatTemplate
from olmo_train.data.tokenizer import Tokenizer, load_tokenizer
from olmo_train.inference.cache import CachedDecoder, decoder_for
from olmo_train.inference.decoding import Decoding, capacity_for
from olmo_train.inference.sampling import Sampling
from olmo_train.inference.text_stream import TextStream
from olmo_train.interop.hf.weights import HfWeights
from olmo_train.interop.lora import merged
from olmo_train.interop.mtp import with_mtp
from olmo_train.interop.weights import use_weights
from olmo_train.model.transformer import Transformer

DEFAULT_NEW_TOKENS = 128


def load_model(
    weights: Weights,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Transformer:
    """Return the whole, unsplit model with these weights, for inference."""
    weights.require_plugins()
    weights = merged(weights)  # With its adapters folded in, a model decodes as fast as its base.
    weights = with_mtp(weights, None)
    with torch.device("meta"):
        model = Transformer(weights.model, weights.seed).to(dtype)
    model.to_empty(device=device).build_tables()
    weights.restore(model)
    return model.eval().requires_grad_(False)


class Generator:
    """Continues prompts: `Generator.load(checkpoint).generate(["one", "two"], temperature=0)`."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer, *, compile: bool = False) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.stop_ids: Collection[int | None] = tokenizer.stop_ids
        self._with_template = False
        self._decoder = decoder_for(model)
        self._step: Callable[..., Tensor] = self._decoder.forward
        if compile:
            require(
                self._decoder is CachedDecoder,
                "a model with a module that has no cache generates without compiling",
            )
            fullgraph = all(part.is_native for part in model.config.parts_in_use())
            on_gpu = model.embedding.weight.is_cuda
            if on_gpu:
                synchronise_before_reading_back()
            self._step = torch.compile(
                CachedDecoder.forward,
                fullgraph=fullgraph,
                dynamic=False,
                mode="reduce-overhead" if on_gpu else None,
            )

    @classmethod
    def load(
        cls,
        checkpoint: str | os.PathLike[str],
        *,
        tokenizer: str | None = None,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        compile: bool = False,
    ) -> "Generator":
        def build(weights: Weights) -> Generator:
            found = load_tokenizer(tokenizer) if tokenizer else weights.tokenizer()
            if found is None:
                raise UserError(f"{weights.name} has no tokenizer; name one with --tokenizer")
            generator = cls(load_model(weights, device, dtype), found, compile=compile)
            if isinstance(weights, HfWeights):  # Prompts and stops are then as in transformers.
                generator._with_template = True
                generator.stop_ids = {*found.extras.eos_ids, *weights.eos_ids} or generator.stop_ids
            return generator

        return use_weights(os.fspath(checkpoint), build)

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int | None = None,
        **sampling: Any,
    ) -> list[str]:
        """Return the continuations, without the prompts.

        It takes the options of `stream` and `stream_tokens`.
        """
        texts = [""] * len(prompts)
        for row, text in self.stream(prompts, max_new_tokens, **sampling):
            texts[row] += text
        return texts

    def stream(
        self,
        prompts: Sequence[str],
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> Iterator[tuple[int, str]]:
        """Yield (which prompt, more text), never splitting a character.

        With `chat`, each prompt is a user's message, and the text is the assistant's answer.
        `chat_template_kwargs` sets the template's variables.
        """
        require(not isinstance(prompts, str), "pass a list of prompts, not one string")
        require(chat or not chat_template_kwargs, "--chat-template-kwargs needs --chat")
        if chat:
            require(
                self.tokenizer.extras.chat_template,
                "this model has no chat template; `prepare --chat` gives one",
            )
            template = ChatTemplate(self.tokenizer)
            variables = chat_template_kwargs or {}
            encoded = [template.encode_prompt(prompt, variables) for prompt in prompts]
            sampling["also_stop_at"] = set(template.turn_ends.values())
        else:
            encoded = [self.tokenizer.encode_prompt(prompt, self._with_template) for prompt in prompts]
        # With no prompt, the model starts as it would after the end of a document.
        encoded = [ids or [self.tokenizer.eos_id or 0] for ids in encoded]

        streams = [TextStream(self.tokenizer, ids) for ids in encoded]
        for row, token in self.stream_tokens(encoded, max_new_tokens, **sampling):
            if text := streams[row].add(token):
                yield row, text
        for row, stream in enumerate(streams):
            if text := stream.rest():
                yield row, text

    def _checked_length(self, prompts: Sequence[Sequence[int]], max_new_tokens: int | None) -> int:
        """Return how many tokens to generate. Refuse prompts that the model cannot take."""
        config = self.model.config
        longest = max(map(len, prompts))
        if max_new_tokens is None:
            max_new_tokens = max(1, min(DEFAULT_NEW_TOKENS, config.context - longest))

        require(
            max_new_tokens >= 0,
            f"the number of new tokens must be 0 or more, not {max_new_tokens}",
        )
        require(
            longest + max_new_tokens <= config.context,
            f"a prompt of {longest} tokens and {max_new_tokens} new ones exceed the model's "
            f"context length of {config.context} tokens",
        )
        fits = all(ids and 0 <= min(ids) <= max(ids) < config.vocab_size for ids in prompts)
        require(
            fits,
            f"a prompt is empty, or has a token outside the model's vocabulary of {config.vocab_size}",
        )
        return max_new_tokens

    @torch.inference_mode()
    def stream_tokens(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | None = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        also_stop_at: Collection[int] = (),
    ) -> Iterator[tuple[int, int]]:
        """Yield (which prompt, its next token) up to its EOS. Row i is seeded by (seed, i) alone."""
        sampling = Sampling(temperature, top_k, top_p)
        if not prompts:
            return
        max_new_tokens = self._checked_length(prompts, max_new_tokens)

        capacity = capacity_for(max(map(len, prompts)) + max_new_tokens)
        decoder = self._decoder(self.model, len(prompts), capacity)
        device = self.model.embedding.weight.device
        decoding = Decoding(prompts, device, prefill=decoder, step=partial(self._step, decoder))

        rngs = [random.Random(f"{seed}/{row}") for row in range(len(prompts))]
        # The head's padding rows stand for no text, so they are never sampled.
        n_real = min(self.model.config.vocab_size, self.tokenizer.vocab_size)
        chosen = [0] * len(prompts)
        running = list(range(len(prompts)))
        stop_ids = {*self.stop_ids, *also_stop_at}
        for step in range(max_new_tokens):
            if step:
                decoding.advance(chosen)
            for row in running:
                chosen[row] = sampling.choose(decoding.logits[row, :n_real], rngs[row].random())
            running = [row for row in running if chosen[row] not in stop_ids]
            yield from ((row, chosen[row]) for row in running)
            if not running:
                return
