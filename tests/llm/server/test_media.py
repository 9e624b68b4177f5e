"""Audio and images through OpenAI's client."""

import base64
import io
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import etwgpu
from tests.language_models import exported
from tests.media import encoded_audio, noise, picture, small_vision_model, small_whisper
from tests.serving import serving


def test_transcriptions_are_the_librarys_in_each_format(tmp_path):
    path = exported(small_whisper(tmp_path / "whisper")[2], context=None)
    files = [encoded_audio(noise(seconds)[None], 16000, "wav", "pcm_f32le") for seconds in (1, 5, 1.5)]
    with etwgpu.LanguageModel(path) as model:
        texts = ["".join(model.generate(audio=file)) for file in files]
        english = "".join(model.generate("Hint", audio=files[0], task="translate"))
        timed = model.generate(audio=files[1], language="de", timestamps=True)
        list(timed)
    with serving(path, "--max-sequences", 2) as server:
        audio = server.client.audio

        def transcribe(content, **options):
            return audio.transcriptions.create(model="m", file=("talk.wav", content), **options)

        with ThreadPoolExecutor(3) as pool:
            assert [reply.text for reply in pool.map(transcribe, files)] == texts
        assert transcribe(files[0], response_format="text") == texts[0] + "\n"
        assert audio.translations.create(model="m", file=files[0], prompt="Hint").text == english != texts[0]
        verbose = transcribe(files[1], response_format="verbose_json", language="de")
        assert (verbose.language, verbose.duration) == ("de", 5)
        assert [(each.start, each.end, each.text) for each in verbose.segments] == timed.segments
        subtitles = transcribe(files[1], response_format="srt", language="de")
        assert len(re.findall(r"00:00:0\d,\d{3} --> 00:00:0\d,\d{3}\n", subtitles)) == len(timed.segments)
        for content, options, message in [
            (b"", {}, "talk.wav is empty"),
            (b"no sound", {}, "talk.wav is damaged"),
            (files[0], {"language": "xx"}, "language is 'xx'"),
            (files[0], {"timestamp_granularities": ["word"]}, "should be 'segment'"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                transcribe(content, **options)
        with pytest.raises(openai.BadRequestError, match="file"):
            server.client.post("/audio/transcriptions", cast_to=str, body={"file": str(path)})
        with pytest.raises(openai.BadRequestError, match="needs audio"):
            server.chat()
        server.wait_until_all_is_free()


@pytest.mark.slow
def test_a_chat_takes_an_image_as_a_data_url_and_in_no_other_way(tmp_path):
    path = exported(small_vision_model("idefics3", tmp_path / "model")[2], context=160)
    picture(40, 30).save(file := io.BytesIO(), "PNG")
    (tmp_path / "image.png").write_bytes(file.getvalue())
    with etwgpu.LanguageModel(path) as model:
        wanted = "".join(model.generate("What?", images=[tmp_path / "image.png"], max_tokens=8))
    with serving(path) as server:

        def ask(url):
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
            return server.chat([{"role": "user", "content": parts}], max_tokens=8).choices[0].message.content

        assert ask("data:image/png;base64," + base64.b64encode(file.getvalue()).decode()) == wanted
        for url, message in [
            (str(tmp_path / "image.png"), "must be a data URL"),
            (server.url, "must be a data URL"),
            ("data:image/png;base64,", "Image 1 is empty"),
            ("data:image/png;base64,AAAA", "Image 1 is no image"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                ask(url)
