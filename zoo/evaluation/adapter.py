"""lm-eval's three kinds of request. Texts are tokenised, cut and stopped as by its transformers back end."""

import collections
import dataclasses
import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from zoo.api.model import Model
from zoo.api.summaries import weight_totals
from zoo.arguments import check_names, whole_number
from zoo.display import progress_bar
from zoo.engine.engine import Engine
from zoo.engine.request import Request
from zoo.engine.room import shortest_stem
from zoo.engine.scoring import Report, Score, score_pairs
from zoo.engine.settings import Settings, check_setting, prompt_options
from zoo.engine.sharing import savings
from zoo.errors import CapacityError, InputError
from zoo.inputs.buckets import default_chunk
from zoo.inputs.chat import ChatTemplate
from zoo.inputs.processor import THINKING, PromptOptions
from zoo.inputs.tokenizer_files import named_tokens, read_settings

Pair = tuple[list[int], list[int]]

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "seed")
# The scheduler looks through its whole queue at every step, and a task may have a hundred thousand requests.
_MOST_QUEUED = 1024


class ZooLM(TemplateLM):
    """A model for `lm_eval.simple_evaluate(model=...)`.

    Args:
        batch_size: The most rows to run at once. By default it suits the device, and fewer run if memory is short.
        max_length: Longer contexts lose their beginnings, and texts for perplexity are cut into windows this long.
            By default the model's context.
        drop_reasoning: Give tasks only what follows a reply's reasoning.
        seed: For tasks that sample.
        progress: Whether to show a progress bar. By default terminals and notebooks get one.
        chat_options: `enable_thinking`, `reasoning_effort` and `template_options`, as in `Model.generate`.
    """

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        max_length: int | None = None,
        drop_reasoning: bool = False,
        seed: int = 0,
        progress: bool | None = None,
        **chat_options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(model, Model):
            raise InputError(f"ZooLM takes a language model from zoo.load, not a {type(model).__name__}")
        if model.tokenizer is None:
            raise InputError("lm-eval's tasks are text, and this model has no tokenizer (tokenizer.json)")
        check_names(chat_options, (*THINKING, "template_options"))
        check_setting("seed", seed)
        context = model.config.decoder.context_length
        self.model, self._tokenizer = model, model.tokenizer
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.max_length = whole_number(
            "max_length", context if max_length is None else max_length, 1, context, "the model's context"
        )
        self._drop_reasoning, self._seed, self._progress = drop_reasoning, seed, progress
        self._named_tokens = named_tokens(read_settings(self._tokenizer.files))

        options = prompt_options(chat_options)
        self._chat_variables = dict(options.template_options)
        self._chat_variables |= {name: value for name in THINKING if (value := getattr(options, name)) is not None}
        if self._chat_variables:
            # Refuses those that the template does not read.
            model.prepare([{"role": "user", "content": "?"}], **chat_options)

    # Text

    @property
    def eot_token_id(self) -> int:
        if not self.model.stop_token_ids:
            raise InputError("lm-eval begins a text with the model's end token, and this checkpoint names none")
        return self.model.stop_token_ids[0]

    @property
    def prefix_token_id(self) -> int:
        """What stands for an empty context."""
        start = self._tokenizer.token_id(self._named_tokens.get("bos_token", ""))
        return self.eot_token_id if start is None else start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """lm-eval hands a rendered chat back as plain text, so control tokens that are spelt in it are real."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._tokenizer.token(self.prefix_token_id) or "")
        return self._tokenizer.encode(string, control_tokens=True, add_special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        self._template.check_nothing_is_lost(chat_history, None, self._chat_variables)
        return self._template.render(
            chat_history, continue_final_message=not add_generation_prompt, **self._chat_variables
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise InputError(f"only the checkpoint's default chat template can be applied, not {chat_template!r}")
        return self._template.sources[0] if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keeps rendered prompts under this name, so it covers all that shapes them."""
        rendering = [self._template.sources[0], self._template.tokens, self._chat_variables]
        return "zoo-" + hashlib.sha256(json.dumps(rendering, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """For the "config" of lm-eval's results."""
        count, types, _ = weight_totals(self.model)
        settings = {"max_length": self.max_length, "drop_reasoning": self._drop_reasoning, "seed": self._seed}
        return {"model_num_parameters": count, "model_dtype": types, "model_args": settings | self._chat_variables}

    @property
    def _template(self) -> ChatTemplate:
        if self.model.processor.template is None:
            raise InputError("this model has no chat template to apply")
        return self.model.processor.template

    # Scoring

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        for (context, continuation), context_ids, token_ids in requests:
            if not context_ids or not token_ids:
                raise InputError(f"{continuation!r} after {context[-40:]!r} leaves one of the two without tokens")
            if len(token_ids) > self.max_length:
                raise CapacityError(f"a continuation of {len(token_ids)} tokens exceeds max_length, {self.max_length}")
        # A continuation's last token is only predicted, and takes no room.
        room = [self.max_length + 1 - len(token_ids) for *_, token_ids in requests]
        contexts = self._ends([context for _, context, _ in requests], room)

        def keep(number: int, score: Score) -> None:
            self.cache_hook.add_partial("loglikelihood", requests[number][0], (score.total, score.greedy))

        pairs = [(context, token_ids) for context, (*_, token_ids) in zip(contexts, requests, strict=True)]
        return [(score.total, score.greedy) for score in self._score(pairs, keep)]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        pairs, owners = [], []
        for index, request in enumerate(requests):
            token_ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length, context_len=1):
                pairs.append(make_disjoint_window(window))
                owners.append(index)
        totals, left = [0.0] * len(requests), collections.Counter(owners)

        def add(number: int, score: Score) -> None:
            index = owners[number]
            totals[index] += score.total
            left[index] -= 1
            if not left[index]:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[index].args, totals[index])

        self._score(pairs, add)
        return totals

    def _score(self, pairs: Sequence[Pair], report: Report) -> list[Score]:
        engine = self._engine()
        with progress_bar("Scoring", self._progress, total=len(pairs)) as bar:

            def counted(number: int, score: Score) -> None:
                report(number, score)
                bar.update()

            return score_pairs(engine.runner, engine.room, pairs, self.batch_size, counted)

    # Generating

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        engine, texts = self._engine(), [""] * len(requests)
        numbers = self._requests(engine, requests)
        # Tasks stay together for the sake of their shared examples. Prompts of similar length need little padding.
        waiting = sorted(numbers, key=lambda one: (requests[numbers[one]].task_name or "", -len(one.prompt)))
        with progress_bar("Generating", self._progress, total=len(requests)) as bar:
            while waiting or engine.busy:
                for _ in range(min(_MOST_QUEUED - len(numbers) + len(waiting), len(waiting))):
                    engine.enqueue(waiting.pop())
                for ended in engine.step():
                    index = numbers.pop(ended)
                    texts[index] = self._text_of(ended)
                    self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
                    bar.update()
        return texts

    def _requests(self, engine: Engine, instances: Sequence[Instance]) -> dict[Request, int]:
        """With the index of each. All are checked before any runs."""
        settings = [self._settings(instance.args[1]) for instance in instances]
        contexts = [self.tok_encode(instance.args[0]) or [self.prefix_token_id] for instance in instances]
        contexts = self._ends(contexts, [self.max_length - one.max_new_tokens for one in settings])
        alike, numbers = collections.defaultdict(list), dict[Request, int]()
        for index, one in enumerate(settings):
            alike[one].append(index)
        # In one call, which gives a repeated prompt another random stream each time.
        for one, indices in alike.items():
            prompts = [self.model.processor.prepare(contexts[index], PromptOptions()) for index in indices]
            numbers.update(zip(engine.requests_for(prompts, one, watched=False), indices, strict=True))
        # Prompts that go on from a stem are prefilled apart from the rest, which can leave a pass mostly empty.
        # So one whose stem saves less than a pass is marked as having none left to compute.
        saved = savings(contexts, shortest_stem())
        for request, index in numbers.items():
            request.stem_length = len(request.prompt) if saved[index] < default_chunk(1) else 0
        return numbers

    def _settings(self, given: Mapping[str, Any]) -> Settings:
        """From a task's generation_kwargs. What they leave open is the checkpoint's, except that it is greedy."""
        options = {name: value for name, value in normalize_gen_kwargs(given).items() if value is not None}
        until, budget = [stop for stop in options.pop("until") if stop], options.pop("max_gen_toks")
        if options.pop("do_sample") and not options.get("temperature"):
            raise InputError("this task's generation_kwargs set do_sample, which needs a temperature above 0")
        if options.pop("num_beams", 1) != 1:
            raise InputError("this task asks for beam search, which is not implemented; set num_beams to 1")
        check_names(options, _SAMPLING, {"max_length": "max_gen_toks"})
        if budget >= self.max_length:
            raise CapacityError(f"max_gen_toks, {budget}, leaves no room for a prompt in max_length, {self.max_length}")
        # Control tokens never reach the text, where stop strings are looked for.
        controls = [self._tokenizer.control_tokens[stop] for stop in until if stop in self._tokenizer.control_tokens]
        options = {"temperature": 0.0, "seed": self._seed, **options}
        return dataclasses.replace(
            self.model.defaults, max_new_tokens=budget, stop=until, stop_token_ids=controls, **options
        )

    def _text_of(self, request: Request) -> str:
        reply, settings = request.reply, request.settings
        if self._drop_reasoning:
            return reply.text
        text = self._tokenizer.decode([token for token in reply.token_ids if token not in settings.ending_token_ids])
        return postprocess_generated_text(text, list(settings.stop), None)

    def _ends(self, contexts: Sequence[list[int]], room: Sequence[int]) -> list[list[int]]:
        if cut := sum(len(context) > most for context, most in zip(contexts, room, strict=True)):
            warnings.warn(
                f"{cut} of {len(contexts)} contexts lose their beginnings to fit max_length, {self.max_length}",
                stacklevel=2,
            )
        return [context[-most:] for context, most in zip(contexts, room, strict=True)]

    def _engine(self) -> Engine:
        return self.model._engine({}, planned=True, slots=self.batch_size)
