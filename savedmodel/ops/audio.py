"""The ops around a speech model: WAV files, spectrograms and cepstra."""

import io
import wave

import numpy as np

from formats.dtypes import OBJECT
from savedmodel.ops.common import FLOAT32, INT32, Value
from savedmodel.ops.op import Kernel, plain, row
from savedmodel.ops.shapes import pad

_FULL_SCALE = 1 << 15


def _decode_wav(*, desired_channels: int = -1, desired_samples: int = -1) -> Kernel:
    def run(contents: Value) -> Value:
        try:
            with wave.open(io.BytesIO(contents.item())) as file:
                header, data = file.getparams(), file.readframes(file.getnframes())
        except (wave.Error, EOFError, RuntimeError) as error:
            raise ValueError(f"the input is not a WAV file of PCM samples: {error!r}") from None
        if header.sampwidth != 2 or len(data) != 2 * header.nframes * header.nchannels:
            raise ValueError("the WAV file is cut short, or its samples are not of 16 bits")
        x = np.frombuffer(data, np.int16).reshape(-1, header.nchannels)
        if desired_samples >= 0:
            x = pad(x[:desired_samples], [(0, max(desired_samples - len(x), 0)), (0, 0)])
        if desired_channels >= 0:  # the last channel is repeated as needed
            x = x.take(range(desired_channels), 1, mode="clip")
        return x.astype(FLOAT32) / _FULL_SCALE, np.uint32(header.framerate).astype(INT32)

    return run


def _encode_wav(x: Value, rate: Value) -> Value:
    if x.ndim != 2 or not x.shape[1] or rate < 1:
        raise ValueError(f"cannot encode audio of shape {x.shape} at {rate} samples a second")
    samples = np.trunc(x * _FULL_SCALE + np.copysign(0.5, x)).clip(-_FULL_SCALE, _FULL_SCALE - 1)
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((x.shape[1], 2, int(rate), len(x), "NONE", ""))
        file.writeframes(samples.astype(np.int16).tobytes())
    return np.array(buffer.getvalue(), OBJECT)


def _spectrogram(*, window_size: int, stride: int, magnitude_squared: bool = False) -> Kernel:
    def run(x: Value) -> Value:
        if x.ndim != 2 or window_size < 2 or stride < 1:
            raise ValueError(f"cannot take windows of {window_size}, {stride} apart, from shape {x.shape}")
        frames = x.T[:, np.arange(0, len(x) - window_size + 1, stride)[:, None] + np.arange(window_size)]
        spectra = np.fft.rfft(frames * np.hanning(window_size + 1)[:-1], 1 << (window_size - 1).bit_length())
        return (np.abs(spectra) ** (2 if magnitude_squared else 1)).astype(FLOAT32)

    return run


def _mel(hertz: Value) -> Value:
    return 1127 * np.log1p(hertz / 700)


def _mfcc(
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Kernel:
    low, high, count = lower_frequency_limit, upper_frequency_limit, filterbank_channel_count

    def run(powers: Value, rate: Value) -> Value:
        if powers.ndim != 3 or powers.shape[2] < 2 or rate < 1 or dct_coefficient_count > count:
            raise ValueError(f"cannot take cepstra of shape {powers.shape} at {rate} samples a second")
        bins, step = np.arange(powers.shape[2]), 0.5 * int(rate) / (powers.shape[2] - 1)
        peaks, spacing = np.linspace(_mel(low), _mel(high), count + 2, retstep=True)
        triangles = (1 - np.abs(_mel(bins * step)[:, None] - peaks[1:-1]) / spacing).clip(0)
        triangles[(bins < int(1.5 + low / step)) | (bins > int(high / step))] = 0
        cosines = np.cos(np.pi / count * np.outer(np.arange(count) + 0.5, np.arange(dct_coefficient_count)))
        energies = np.log((np.sqrt(powers) @ triangles).clip(1e-12))
        return (energies @ cosines * np.sqrt(2 / count)).astype(FLOAT32)

    return run


OPS = {
    "AudioSpectrogram": row(_spectrogram, "spectrogram", ""),
    "DecodeWav": row(_decode_wav, "audio sample_rate", ""),
    "EncodeWav": plain(_encode_wav, "contents", ""),
    "Mfcc": row(_mfcc, ignores=""),
}
