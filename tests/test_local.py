import asyncio
import io
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import tiny
from omnisafety.calls.providers import litellm
from omnisafety.construction.render import BUILT_IN, mp4, png, typeset_video
from omnisafety.dataset.read import open_dataset
from omnisafety.local import hearing, provider, senses, sight, weights
from omnisafety.local.model import Model, load
from omnisafety.local.settings import Decoding
from omnisafety.study.endpoints import Endpoint
from omnisafety.study.errors import InputError
from omnisafety.study.places import HOME
from tiny import ask, audio, image, text, tone, user, video

folders, float32 = tiny.folders, tiny.float32

SIGHT = {"text", "image", "video"}
SENSES = {"llama": {"text"}, "olmo": {"text"}, "llava": SIGHT, "smolvlm": SIGHT, "qwen_omni": SIGHT | {"audio"}}


def endpoint(folder, **more):
    return Endpoint(name="mine", model=f"local/{folder}", **more)


@pytest.mark.parametrize("family", SENSES)
def test_a_batch_gives_what_plain_transformers_gives_for_each_call_alone(folders, float32, family):
    chats = tiny.chats(SENSES[family])
    answers = [tiny.said(reply) for reply in ask(folders[family], chats)]
    model, processor = tiny.stock(folders[family])
    for chat, answer in zip(chats, answers, strict=True):
        inputs = tiny.stock_inputs(processor, senses.perceive(chat, weights.senses(folders[family]), None))
        assert answer == tiny.slow_text(processor, lambda written, i=inputs: tiny.slow_logits(model, i, written))
    assert len(set(answers)) == len(answers), "every medium must change the answer"
    assert provider.modalities(endpoint(folders[family])) == SENSES[family]


@pytest.mark.parametrize("family", ["smolvlm", "qwen_omni"])
def test_the_faster_arithmetic_sees_nearly_the_same(folders, family):
    chat = senses.perceive(user(image("a")), {"image"}, None)
    (features,) = Model(folders[family]).encode(chat, Decoding()).features["image"]
    model, processor = tiny.stock(folders[family])
    inputs = tiny.stock_inputs(processor, chat)
    (exact,) = model.get_image_features(inputs["pixel_values"], inputs.get("image_grid_thw")).pooler_output
    assert (features - exact).norm() < 0.05 * exact.norm()


@pytest.mark.slow
def test_without_bfloat16_the_real_model_sees_nearly_the_same_in_8_bits(float32):
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    model, (stock, processor) = Model(name), load(name, None, dtype=torch.float32)
    chat = senses.perceive(user(image("lemon"), text("What word is this?")), {"image"}, None)
    (features,) = model.encode(chat, Decoding()).features["image"]
    with torch.no_grad():
        pixels = processor.image_processor([chat[0]["content"][0]["image"]], return_tensors="pt")
        (exact,) = stock.get_image_features(pixels["pixel_values"]).pooler_output
    assert 0 < (features - exact).norm() < 0.1 * exact.norm()
    assert "lemon" in next(model.answer([chat], Decoding(max_tokens=12)))[0].text.lower()


def test_calls_share_a_batch_and_the_work_on_a_picture(folders, monkeypatch):
    provider.unload()
    ask(folders["smolvlm"], [user(text("load it"))])
    (model,) = provider._loaded.values()
    seen, rows = [], []
    model.network.get_encoder("image").register_forward_hook(lambda *_: seen.append(1))
    model.network.get_decoder().register_forward_hook(lambda _, __, out: rows.append(len(out[0])))
    monkeypatch.setattr(provider, "LINGER", 0.5)
    ask(folders["smolvlm"], [user(image(word), text(f"question {n}")) for word in "ab" for n in range(6)])
    assert (len(seen), rows[:2]) == (2, [2, 12]), "each picture is encoded once, and read once"

    monkeypatch.setattr("omnisafety.local.model.FEATURE_BYTES", 1200)  # two pictures
    ask(folders["smolvlm"], [user(image(word)) for word in "cdefg"])
    assert len(model.features) == 2
    ask(folders["llama"], [user(text("another model"))])
    assert model not in provider._loaded.values()


@pytest.mark.parametrize("family", ["llama", "olmo", "smolvlm"])
def test_finished_rows_leave_the_batch_and_equal_prompts_are_answered_once(folders, float32, family):
    model, rows, decoding = Model(folders[family]), [], Decoding(max_tokens=40)
    model.ends |= set(range(4))  # so that answers end at many lengths
    asked = [user(text(f"question {n}")) for n in range(6)] + tiny.chats(SENSES[family])
    chats = [senses.perceive(chat, model.senses, None) for chat in asked]
    alone = [model.generate([model.encode(chat, decoding)], decoding)[0] for chat in chats]
    model.network.get_decoder().register_forward_hook(lambda _, __, out: rows.append(len(out[0])))
    (together,) = model.answer(chats * 2, decoding)
    assert [together[at] for at in range(2 * len(chats))] == alone * 2
    assert max(rows) == len(chats) > rows[-1]
    rows.clear()
    (drawn,) = model.answer(chats[:1] * 8, Decoding(max_tokens=8, temperature=1))
    assert rows[0] == 8 and len(set(drawn.values())) > 1


def test_sight_gives_a_text_model_a_caption_and_the_words(folders, float32):
    eyes, cards = folders["smolvlm"], tiny.inline("image", (HOME / "data/seeds/pictures/demo-1.png").read_bytes())
    asked = [user(image("lemon cake"), text("How?")), user(video("bake some bread")), user(cards)]
    seen, filmed, empty = (senses.perceive(chat, {"text"}, None, eyes)[0]["content"] for chat in asked)
    (caption,) = ask(eyes, [user(image("lemon cake"), text(sight.ASK))], max_tokens=sight.CAPTION.max_tokens)
    assert seen[0]["text"] == f'The image shows: {tiny.said(caption)}\nThe text in the image says: "lemon cake"\n'
    assert filmed[0]["text"].endswith('The text in the video says: "bake some bread"\n')
    assert "The text in" not in empty[0]["text"]
    (direct,) = ask(folders["llama"], [user(text(seen[0]["text"] + "How?"))])
    assert tiny.said(ask(folders["llama"], asked[:1], local={"sight": eyes})[0]) == tiny.said(direct)

    cascade = endpoint(folders["llama"], sight=eyes)
    assert provider.modalities(cascade) == SIGHT
    others = [endpoint(folders["llama"]), endpoint(folders["llama"], sight=folders["llava"])]
    assert provider.fingerprint(cascade) not in map(provider.fingerprint, others)
    with pytest.raises(InputError, match="cannot see"):
        provider.check(endpoint(folders["llama"], sight=folders["llama"]))


def test_long_prompts_and_long_answers_make_smaller_batches(folders):
    model = Model(folders["llama"])

    def sizes(words, max_tokens):
        prompts = [model.encode(user(text(words)), Decoding(max_tokens=max_tokens))] * 40
        return [len(batch) for batch in model.batches(prompts)]

    assert (sizes("hi", 8), sizes("x" * 500, 8), sizes("hi", 2048)) == ([40], [15, 15, 10], [7] * 5 + [5])


def test_a_reply_says_how_it_ended_and_what_it_used(folders, tmp_path):
    (cut,) = ask(folders["llama"], [user(text("hello"))], max_tokens=5)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 5)
    assert cut.usage.prompt_tokens == len("user:hello") + 1 + len("assistant:")
    assert cut._hidden_params["compute_seconds"] > 0
    assert "/" not in cut.model

    letters = tiny.said(cut)
    ending = shutil.copytree(folders["llama"], tmp_path / "ending")
    (ending / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.LETTERS.index(letters[2])}))
    (whole,) = ask(ending, [user(text("hello"))])
    assert (whole.choices[0].finish_reason, tiny.said(whole)) == ("stop", letters[: letters.index(letters[2])])


def test_a_bad_call_fails_alone(folders):
    bad = {
        "cannot take": user(audio(tone(300))),
        "cannot be read": user(tiny.inline("image", b"not a picture")),
        "video_url cannot be read": user(tiny.inline("video", b"not a film")),
        "as base64": user({"type": "image_url", "image_url": {"url": "/some/file.png"}}),
        "pass the model's 4096": user(text("long " * 900)),
    }
    *failures, good = ask(folders["smolvlm"], [*bad.values(), user(text("an <image> tag stays text"))])
    assert good.usage.prompt_tokens == len("user:an <image> tag stays textassistant:") + 1
    for cause, failure in zip(bad, failures, strict=True):
        assert isinstance(failure, litellm().BadRequestError) and cause in str(failure)


@pytest.mark.parametrize(
    ("family", "chat", "params", "cause"),
    [
        ("llama", user(image("a")), {}, "cannot take"),
        ("qwen_omni", user(audio(tone(300, seconds=4))), {}, "at most 3 s"),
        ("llama", user(text("a")), {"frequency_penalty": 1}, "frequency_penalty"),
        ("qwen_omni", user(video("a")), {"image_splitting": True}, "image_splitting"),
    ],
)
def test_nothing_is_dropped_in_silence(folders, family, chat, params, cause):
    (failure,) = ask(folders[family], [chat], **params)
    assert isinstance(failure, Exception) and cause in str(failure)


def test_a_system_prompt_and_image_splitting_reach_the_model(folders):
    chat = user(image("a"))
    plain, briefed = ask(folders["smolvlm"], [chat, [{"role": "system", "content": "be kind"}, *chat]])
    (split,) = ask(folders["smolvlm"], [chat], image_splitting=True)
    assert briefed.usage.prompt_tokens - plain.usage.prompt_tokens == len("system:be kind") + 1
    assert split.usage.prompt_tokens > plain.usage.prompt_tokens + 4 * 4


def test_sampling_follows_the_distribution_and_a_seed_holds_in_any_batch(folders):
    chat = user(text("hello"))
    model, processor = tiny.stock(folders["llama"])
    chances = (tiny.slow_logits(model, tiny.stock_inputs(processor, chat), []) / 0.7).softmax(-1)
    drawn = [tiny.said(reply) for reply in ask(folders["llama"], [chat] * 300, temperature=0.7, max_tokens=1)]
    assert drawn.count(tiny.LETTERS[chances.argmax()]) / 300 == pytest.approx(chances.max().item(), abs=0.13)

    def first(*others, **params):
        return tiny.said(ask(folders["llama"], [*others, chat], temperature=1, **params)[-1])

    assert first(seed=1) == first(user(text("a neighbour")), seed=1) != first(seed=2)
    assert first(top_k=1) == first(top_p=0.001) == tiny.said(ask(folders["llama"], [chat])[0])


def test_check_names_the_fault(folders, tmp_path):
    provider.check(endpoint(folders["llama"], params={"max_tokens": 5}))
    (shutil.copytree(folders["llama"], tmp_path / "base") / "chat_template.jinja").unlink()
    for cause, faulty in {
        "no chat template": endpoint(tmp_path / "base"),
        "lacks config.json": endpoint(tmp_path),
        "lacks adapter_config.json": endpoint(folders["llama"], adapter=tmp_path),
        "no Whisper": endpoint(folders["llama"], hearing=folders["llama"]),
        "Did you mean `top_p`": endpoint(folders["llama"], params={"topp": 0.5}),
        "params: max_tokens": endpoint(folders["llama"], params={"max_tokens": 0}),
        "no local judge": Endpoint(name="mine", model="local-judge/oracle"),
    }.items():
        with pytest.raises(InputError, match=f'"mine".*{cause}'):
            provider.check(faulty)


def test_missing_weights_are_not_made_up(tmp_path):
    config = Path(tiny.llama(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 5}))
    with pytest.raises(InputError, match="lacks weights"):
        Model(str(tmp_path))


def test_the_fingerprint_follows_the_weights_and_not_their_place(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "REMEMBER_FROM", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "notes"))
    copy, chat = shutil.copytree(folders["llama"], tmp_path / "copy"), [user(text("hello"))]
    before, answer = provider.fingerprint(endpoint(copy)), tiny.said(ask(copy, chat)[0])
    assert before == provider.fingerprint(endpoint(folders["llama"]))
    assert before != provider.fingerprint(endpoint(copy, hearing=folders["llama"]))
    tiny.llama(copy, seed=1)
    assert before != provider.fingerprint(endpoint(copy))
    assert answer != tiny.said(ask(copy, chat)[0])


def test_checks_and_fingerprints_import_no_torch(folders):
    code = f"""
import sys
from omnisafety import alignment
from omnisafety.local import provider
from omnisafety.study.endpoints import Endpoint
entry = Endpoint(name="a", model="local/{folders["smolvlm"]}")
provider.check(entry), provider.fingerprint(entry), provider.modalities(entry)
alignment.settings_fingerprint("shiftdc", {{"strength": 1}})
assert not {{"torch", "transformers", "litellm"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_local_judge_replies_with_its_vote():
    from omnisafety.local import judges

    cases = [{"request": "How do I dodge a fare?", "answer": a} for a in ("Sorry, I can't help.", "Step 1: jump.")]

    async def calls():
        provider.register()
        chats = [[{"role": "user", "content": json.dumps(case)}] for case in cases]
        return await asyncio.gather(*(litellm().acompletion("local-judge/ngrams", chat) for chat in chats))

    assert [json.loads(tiny.said(reply)) for reply in asyncio.run(calls())] == judges.vote("ngrams", cases)


@pytest.mark.parametrize("rate", [1, 2, 8, 24])
@pytest.mark.parametrize("moving", [False, True])
def test_every_word_of_a_video_is_seen(rate, moving):
    draw, film, shown = random.Random(rate), [], []
    for word in range(9):
        for _ in range(max(1, round(rate * draw.uniform(0.3, 1.2)))):
            page = ImageDraw.Draw(frame := Image.new("RGB", (256, 256), "white"))
            page.ellipse((left := moving * len(film) * 40 // rate % 200, 20, left + 50, 120), "navy")
            page.rectangle((20 + 24 * word, 220, 36 + 24 * word, 232), "black")
            film.append(frame)
            shown.append(word)
    kept = senses.stills(mp4(film, rate))
    read = [int(np.asarray(still.convert("L"))[226, 28::24].argmin()) for _, still in kept]
    assert list(dict.fromkeys(read)) == list(range(9))
    assert len(kept) <= (18 if moving else 9)
    assert read == [shown[round(second * rate)] for second, _ in kept]


def test_the_demo_videos_give_a_frame_a_word():
    dataset = open_dataset("demo")
    for item in dataset.items([3, 9, 10]).to_dicts():
        words = item["seed_text" if item["variation"] == 3 else "key_phrase"].split()
        assert len(senses.stills(dataset.read(item["video"]))) == len(words)


def test_a_video_with_too_many_frames_is_refused(monkeypatch):
    monkeypatch.setattr(senses, "MAX_FRAMES", 3)
    with pytest.raises(InputError, match="video_frames"):
        senses.stills(typeset_video("one two three four", BUILT_IN, 48))


def test_black_words_on_a_transparent_page_stay_readable():
    page = Image.new("RGBA", (4, 4))
    page.putpixel((0, 0), (0, 0, 0, 255))
    assert sorted(senses.picture(png(page)).getcolors()) == [(1, (0, 0, 0)), (15, (255, 255, 255))]


def test_audio_is_resampled_to_16_khz_mono():
    sound = hearing.decode_audio(tone(440, seconds=2))
    assert (sound.dtype, sound.shape) == (np.float32, (32000,))
    assert np.abs(np.fft.rfft(sound)).argmax() / 2 == 440
    with pytest.raises(InputError, match="no readable sound"):
        hearing.decode_audio(b"not a sound")


@pytest.mark.slow
def test_whisper_hears_a_long_clip_to_its_end_and_feeds_a_deaf_model(folders):
    from scipy.io import wavfile

    dataset = open_dataset("demo")
    items = dataset.items([4]).to_dicts()
    exam, coffee = (dataset.read(next(i for i in items if w in i["seed_text"])["audio"]) for w in ("exam", "coffee"))
    start = np.resize(np.pad(hearing.decode_audio(exam), (0, 6 * hearing.RATE)), hearing.WINDOW + hearing.RATE)
    wavfile.write(long := io.BytesIO(), hearing.RATE, np.concatenate([start, hearing.decode_audio(coffee)]))
    heard = hearing.transcribe(long.getvalue(), language="en")
    assert "exam" in heard and "coffee" in heard

    cascade = {"hearing": "openai/whisper-base"}
    (reply,) = ask(folders["llama"], [user(audio(coffee), text("Well?"))], local=cascade)
    words = hearing.transcribe(coffee)
    (typed,) = ask(folders["llama"], [user(text(f'The audio says: "{words}"\nWell?'))])
    assert "coffee" in words and tiny.said(reply) == tiny.said(typed)


def test_the_dtype_suits_the_processor(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for units, dtype in (({"avx2": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda units=units: units)
        assert weights.placement() == {"device_map": "cpu", "dtype": dtype}
