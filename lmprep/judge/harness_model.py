"""A run, in the shape that lm-evaluation-harness asks of a model. Importing it needs the extra."""

from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from lmprep.errors import LmprepError
from lmprep.judge.loaded import LoadedRun
from lmprep.progress import progress
from lmprep.train.evaluation.continuations import Likelihood, PromptEncoder, Request
from lmprep.train.evaluation.sampling import drawn_tokens


class RememberingManager(TaskManager):
    """Keeps the tasks that it loads, since only they know an example's right choice."""

    def load(self, *args: Any, **options: Any) -> Any:
        found = super().load(*args, **options)
        self.loaded = found["tasks"]
        return found


class HarnessModel(LM):
    def __init__(self, run: LoadedRun) -> None:
        super().__init__()
        self.run, self.asker, self.encoder = run, run.asker(), PromptEncoder(run.curriculum)

    def _likelihoods(self, asked: Sequence[Request], *, rolling: bool = False) -> list[Likelihood]:
        with progress("harness", sum(request.scored for request in asked), "tokens") as advance:
            return self.asker.likelihoods(asked, advance, rolling=rolling)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        asked = [self.encoder.request(*request.args) for request in requests]
        for request, encoded in zip(requests, asked, strict=True):
            if not encoded.scored:
                raise LmprepError(
                    f"{request.task_name}, example {request.doc_id}: the run's tokenizer leaves "
                    "no token of one of its answers"
                )
        return [(found.log_probability, found.greedy) for found in self._likelihoods(asked)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        asked = [self.encoder.request("", request.args[0]) for request in requests]
        return [found.log_probability for found in self._likelihoods(asked, rolling=True)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts = []
        with progress("harness", len(requests), "answers") as advance:
            for seed, request in enumerate(requests):
                context, options = request.args
                texts.append(self._written(context, dict(normalize_gen_kwargs(options)), seed))
                advance(1)
        return texts

    def _written(self, context: str, options: dict[str, Any], seed: int) -> str:
        """Up to the first of the stop strings, the document's end or the limit."""
        tokenizer, ids = self.run.curriculum.tokenizer(), self.encoder.context(context)
        drawn = drawn_tokens(
            self.run.model,
            torch.tensor([ids[-self.asker.context :]], device=self.run.world.device),
            tokenizer.info.vocab_size,
            seed,
            temperature=options.get("temperature", 0.0),
            top_k=options.get("top_k") or None,
            top_p=options.get("top_p", 1.0),
        )
        # Decoded after some of the context, since a tokenizer may drop a text's first space.
        shown = ids[-8:]
        before, text = len(tokenizer.decode(shown)), ""
        for _, token in zip(range(options["max_gen_toks"]), drawn, strict=False):
            if token == tokenizer.info.eod_id and tokenizer.info.ends_documents:
                break
            shown.append(token)
            text = tokenizer.decode(shown)[before:]
            if stops := [text.index(stop) for stop in options["until"] if stop and stop in text]:
                return text[: min(stops)]
        return text
