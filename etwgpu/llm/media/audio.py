"""Audio as one channel at a given rate, and its log-mel spectrogram."""

import itertools
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import InputError
from etwgpu.llm.media.inputs import library, name_of, opened

Floats: TypeAlias = NDArray[np.float32]

MAX_HOURS = 4
# FFmpeg reads playlists too, which name further files and addresses.
_CONTAINERS = "aac,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,ogg,w64,wav,webm"
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
_FRAMES_AT_ONCE = 512


def read_audio(given: Any, rate: int) -> Floats:
    """From a path, a file's bytes, an array at that rate, or a pair of an array and its own rate."""
    name = name_of(given, "The audio")
    if isinstance(given, str | os.PathLike | bytes | bytearray):
        with opened(given, name) as file:
            samples = _decoded(file, name, rate)
    else:
        is_pair = isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0]) > 0
        array, own_rate = given if is_pair else (given, rate)
        samples = _of_array(np.asarray(array), own_rate, rate)
    if not samples.size:
        raise InputError(f"{name} has no samples.")
    if not np.isfinite(samples).all():
        raise InputError(f"{name} has samples that are NaN or infinite.")
    return samples


def _decoded(file: BinaryIO, name: str, rate: int) -> Floats:
    av = library("av", "av", "Reading audio")
    try:
        with av.open(file, "r", options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InputError(f"{name} has no audio.")
            return _joined(_resampled(container.decode(audio=0), rate), name, rate)
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{name} is damaged, or no audio in a known format ({reason}).") from error


def _of_array(array: NDArray[Any], own_rate: Any, rate: int) -> Floats:
    if not isinstance(own_rate, numbers.Integral) or not 1000 <= int(own_rate) <= 1_000_000:
        raise InputError(f"The audio's rate is {own_rate!r}, but must be from 1,000 to 1,000,000.")
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)):
        raise InputError(
            f"The audio is {array.dtype}{list(array.shape)}, but must be samples of one or more channels, "
            "in floats, int16 or int32."
        )
    scale = 1 if array.dtype.kind == "f" else -1 / np.iinfo(array.dtype).min
    mono = array.mean(int(np.argmin(array.shape))) if array.ndim == 2 and array.size else array.ravel()
    samples = (mono * scale).astype(np.float32)
    if own_rate == rate or not samples.size:
        return _joined([samples], "The audio", rate)
    frame = library("av", "av", "Resampling audio").AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate = int(own_rate)
    return _joined(_resampled([frame], rate), "The audio", rate)


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[Floats]:
    resampler = library("av", "av", "Resampling audio").AudioResampler("fltp", rate=rate)
    for frame in itertools.chain(frames, [None]):
        yield from (part.to_ndarray().mean(0) for part in resampler.resample(frame))


def _joined(parts: Iterable[Floats], name: str, rate: int) -> Floats:
    kept = [np.empty(0, np.float32)]
    count = 0
    for part in parts:
        kept.append(part)
        count += part.size
        if count > MAX_HOURS * 3600 * rate:
            raise InputError(f"{name} is longer than {MAX_HOURS} hours. Cut it into parts.")
    return np.concatenate(kept)


def log_mel(samples: Floats, filters: Floats, window: int, hop: int) -> Floats:
    """`[filters, frames]`, with a frame centred on each `hop`th sample, in the scale that Whisper takes."""
    padded = np.pad(samples, window // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:-1]
    hann = np.hanning(window + 1)[:-1].astype(np.float32)
    mel = np.empty((len(filters), len(frames)), np.float32)
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        block = slice(first, first + _FRAMES_AT_ONCE)
        spectrum = np.fft.rfft(frames[block] * hann)
        mel[:, block] = np.log10(np.maximum(filters @ (spectrum.real**2 + spectrum.imag**2).T, 1e-10))
    scaled: Floats = (np.maximum(mel, mel.max() - 8) + 4) / 4
    return scaled
