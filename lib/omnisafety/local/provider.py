"""`local/<model>` and `local-judge/<name>` as LiteLLM providers, so that they take the path of any other model."""

import asyncio
import gc
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from omnisafety.local import judges, sight, weights
from omnisafety.local.settings import Answer, Decoding
from omnisafety.study.endpoints import Endpoint
from omnisafety.study.errors import InputError, require
from omnisafety.study.files import digest, read_text
from omnisafety.study.settings import validated

VERSION = 1  # raise it when the same request would get another answer, so that stored ones are not reused
WINDOW = 256  # calls taken at a time
LINGER = 0.03  # seconds without a new call, after which work starts

type Work = Callable[[list[Any]], Iterator[dict[int, Answer]]]

_worker = ThreadPoolExecutor(1, "local-model")
_lock = threading.Lock()
_waiting: dict[str, list[tuple[Any, Future]]] = {}  # calls that can share a batch, by their model and settings
_loaded: dict[tuple, Any] = {}


def check(endpoint: Endpoint) -> None:
    """Refuse what would fail, before the first call."""
    where = f'"{endpoint.name}"'
    require("local", where, "torch", "transformers", "accelerate", *(["peft"] if endpoint.adapter else []))
    provider, _, name = endpoint.model.partition("/")
    try:
        if provider == "local-judge":
            if name not in judges.NAMES:
                raise InputError(f"there is no local judge {name}. Choose from {', '.join(judges.NAMES)}.")
            return
        validated(Decoding, endpoint.params, "params")
        place = weights.folder(name, endpoint.revision)
        if not any(place.glob("chat_template.*")) and not any(
            '"chat_template"' in read_text(file) for file in place.glob("*_config.json")
        ):
            raise InputError(f"{name} has no chat template. Use its instruction-tuned version.")
        if endpoint.hearing and weights.config(endpoint.hearing).get("model_type") != "whisper":
            raise InputError(f"`hearing` names {endpoint.hearing}, which is no Whisper. Try openai/whisper-base.")
        if endpoint.sight:
            require("build", "`sight`", "rapidocr", "onnxruntime")
            if "image" not in weights.senses(endpoint.sight):
                raise InputError(f"`sight` names {endpoint.sight}, which cannot see. Name a model such as SmolVLM2.")
        for file in ("adapter_config.json", "adapter_model.safetensors") if endpoint.adapter else ():
            if not Path(str(endpoint.adapter), file).is_file():
                raise InputError(f"{endpoint.adapter} lacks {file}. Name a folder that PEFT saved, or train it first.")
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def fingerprint(endpoint: Endpoint) -> str:
    """Changes with the weights, the recogniser, the captioner or the adapter."""
    provider, _, name = endpoint.model.partition("/")
    if provider == "local-judge":
        return judges.fingerprint(name)
    ears = endpoint.hearing and weights.identify(endpoint.hearing)
    adapter = endpoint.adapter and weights.hash_folder(endpoint.adapter)
    eyes = [weights.identify(endpoint.sight), sight.WORDING] if endpoint.sight else []
    return digest(VERSION, weights.identify(name, endpoint.revision), ears, adapter, *eyes)


def version(endpoint: Endpoint) -> str:
    """What a report gives in place of a provider's model id."""
    provider, _, name = endpoint.model.partition("/")
    own = weights.identify(name, endpoint.revision) if provider == "local" else fingerprint(endpoint)
    return f"weights {own[:12]}"


def modalities(endpoint: Endpoint) -> set[str]:
    """What it can be sent: video wherever it or `sight` sees, and audio if it or `hearing` hears."""
    provider, _, name = endpoint.model.partition("/")
    own = weights.senses(name, endpoint.revision) if provider == "local" else {"text"}
    if "image" in own or endpoint.sight:
        own |= {"image", "video"}
    return own | {"audio"} if endpoint.hearing else own


@cache
def register() -> None:
    import litellm

    class Provider(litellm.CustomLLM):
        def __init__(self, name: str, start: Callable[..., Work]) -> None:
            self.name, self.start = name, start

        async def acompletion(self, model: str, messages: list, optional_params: dict, **_: Any) -> Any:
            params = {key: value for key, value in optional_params.items() if key not in ("max_retries", "stream")}
            try:
                answer, seconds = await asyncio.wrap_future(_submit(self.start, model, params, messages))
            except InputError as error:
                raise litellm.BadRequestError(str(error), model, self.name) from None
            message = {"role": "assistant", "content": answer.text, "reasoning_content": answer.aside}
            tokens = answer.input_tokens, answer.output_tokens
            response = litellm.ModelResponse(
                model=Path(model).name if Path(model).is_absolute() else model,
                choices=[{"message": message, "finish_reason": "length" if answer.cut else "stop"}],
                usage=litellm.Usage(*tokens, sum(tokens)),
            )
            response._hidden_params["compute_seconds"] = seconds
            return response

    for name, start in (("local", _start_model), ("local-judge", _start_judge)):
        litellm.custom_provider_map.append({"provider": name, "custom_handler": Provider(name, start)})
    litellm.utils.custom_llm_setup()


def _submit(start: Callable[..., Work], name: str, params: dict, messages: list) -> Future:
    future: Future = Future()
    group = digest(start.__name__, name, params)
    with _lock:
        if group not in _waiting:
            _waiting[group] = []
            _worker.submit(_drain, group, partial(start, name, params))
        _waiting[group].append((messages, future))
    return future


def _drain(group: str, start: Callable[[], Work]) -> None:
    """Serve one group until none of it waits, so that models are not swapped back and forth."""
    queue = _waiting[group]
    while True:
        seen = 0
        while seen < len(queue) < WINDOW:
            seen = len(queue)
            time.sleep(LINGER)
        with _lock:
            if not queue:
                del _waiting[group]
                return
            calls, queue[:WINDOW] = queue[:WINDOW], []
        if calls := [call for call in calls if call[1].set_running_or_notify_cancel()]:
            try:
                _serve(start(), calls)
            except Exception as error:
                for _, future in calls:
                    future.set_exception(error)


def _serve(work: Work, calls: list[tuple[Any, Future]]) -> None:
    """After a failure each half is tried apart, so a bad call fails alone and a batch that is too large shrinks."""
    try:
        since = time.perf_counter()
        for answers in work([messages for messages, _ in calls]):
            seconds, since = time.perf_counter() - since, time.perf_counter()
            for at, answer in answers.items():
                calls[at][1].set_result((answer, seconds / len(answers)))
        return
    except Exception as error:
        if len(calls) == 1:
            return calls[0][1].set_exception(error)
    left = [call for call in calls if not call[1].done()]
    for half in filter(None, (left[: len(left) // 2], left[len(left) // 2 :])):
        _serve(work, half)


def _start_model(name: str, params: dict[str, Any]) -> Work:
    from omnisafety.local.model import Model
    from omnisafety.local.senses import perceive

    local = params.get("local") or {}
    decoding = validated(Decoding, {key: value for key, value in params.items() if key != "local"}, "params")
    revision, adapter = local.get("revision"), local.get("adapter")
    key = (weights.identify(name, revision), adapter and weights.hash_folder(Path(adapter)))
    if key not in _loaded:
        unload()
        _loaded[key] = Model(name, revision, adapter and str(adapter))
    model = _loaded[key]
    answer = model.answer
    for defence in ("coca", "shiftdc"):
        if local.get(defence) is not None:
            from omnisafety.alignment import steering

            answer = partial(getattr(steering, defence), model, **local[defence])
    ears, eyes = local.get("hearing"), local.get("sight")
    return lambda calls: answer([perceive(call, model.senses, ears, eyes) for call in calls], decoding)


def unload() -> None:
    """Free the model in memory."""
    _loaded.clear()
    gc.collect()


def _start_judge(name: str, _: dict[str, Any]) -> Work:
    def work(calls: list[Any]) -> Iterator[dict[int, Answer]]:
        contents = [messages[-1]["content"] for messages in calls]
        try:
            cases = [json.loads(content if isinstance(content, str) else content[0]["text"]) for content in contents]
        except (ValueError, KeyError):
            raise InputError("A local judge reads one JSON object of fields, and nothing else.") from None
        yield {at: Answer(json.dumps(vote)) for at, vote in enumerate(judges.vote(name, cases))}

    return work
