"""Audio and images, as people save them."""

import io

import numpy as np
import pytest
from PIL import Image

import etwgpu
from etwgpu.llm.media import audio, images
from tests.media import RATE, encoded_audio, picture


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def assert_is_the_tone(samples, loudness=0.5):
    assert samples.dtype == np.float32 and len(samples) == pytest.approx(RATE, rel=0.1)
    spectrum = np.abs(np.fft.rfft(samples[4000:12000])) / 4000
    assert spectrum.argmax() == 220 and spectrum.max() == pytest.approx(loudness, rel=0.06)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "channels"),
    [
        ("wav", "pcm_u8", 8000, 1),
        ("wav", "pcm_s24le", 96000, 6),
        ("flac", "flac", 22050, 2),
        ("mp3", "mp3", 44100, 2),
        ("ipod", "aac", 44100, 1),
        ("ogg", "libopus", 48000, 1),
        ("webm", "libopus", 48000, 2),
        ("aiff", "pcm_s16be", 11025, 2),
    ],
)
def test_audio_at_any_rate_becomes_the_mean_of_its_channels(container, codec, rate, channels, tmp_path):
    content = np.zeros((channels, rate))
    content[-1] = tone(rate)
    (path := tmp_path / "a talk: é.bin").write_bytes(encoded_audio(content, rate, container, codec))
    assert_is_the_tone(audio.read_audio(path, RATE), 0.5 / channels)


def test_audio_may_be_an_array_with_its_rate():
    assert_is_the_tone(audio.read_audio(tone(RATE), RATE))
    assert_is_the_tone(audio.read_audio((np.int16(np.stack([tone(44100)] * 2, 1) * 32768), 44100), RATE))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"RIFF....WAVEfmt ", "is damaged"),
        (encoded_audio(np.zeros((1, 9)), RATE, "wav", "pcm_s16le")[:-18], "has no samples"),
        (encoded_audio(np.full((1, 9), np.nan), RATE, "wav", "pcm_f32le"), "NaN"),
        (b"ffconcat version 1.0\nfile good.wav\n", "no audio in a known format"),
    ],
    ids=["empty", "damaged", "silent", "nan", "playlist"],
)
def test_bad_audio_is_named(content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.wav").write_bytes(encoded_audio(tone(RATE)[None], RATE, "wav", "pcm_s16le"))
    (tmp_path / "talk.wav").write_bytes(content)
    with pytest.raises(etwgpu.InputError, match=f"talk.wav.*{message}"):
        audio.read_audio("talk.wav", RATE)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_an_image_comes_out_upright_in_8_bits_and_on_white():
    image = picture(30, 20)
    pixels = np.asarray(image)
    exif = Image.Exif()
    exif[0x0112] = 6
    grey = np.asarray(image.convert("L"))
    hidden = np.dstack([pixels, np.zeros((20, 30), np.uint8)])
    cases = [
        (saved(image.rotate(90, expand=True), "JPEG", exif=exif, quality=99, subsampling=0), pixels),
        (saved(image.convert("CMYK"), "TIFF"), pixels),
        (saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"), np.dstack([grey] * 3)),
        (saved(Image.fromarray(hidden), "PNG"), np.full_like(pixels, 255)),
        (pixels.transpose(2, 0, 1) / 255, pixels),
    ]
    for given, wanted in cases:
        assert np.abs(np.asarray(images.read_image(given, "it"), int) - wanted).max() < 8


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (saved(picture(90, 90), "JPEG")[:-300], "Cannot read the image it: image file is truncated"),
        (np.zeros((0, 4, 3), np.uint8), "it has 4 x 0 pixels"),
        (np.full((4, 4, 3), 200.0), "floats from 0 to 1"),
        ("data:text/plain,hello", "it must be a data URL"),
    ],
    ids=["cut", "empty", "range", "url"],
)
def test_a_bad_image_is_named(given, message):
    with pytest.raises(etwgpu.InputError, match=message):
        images.read_image(given, "it")
