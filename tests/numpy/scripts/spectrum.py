"""Welch's spectrum of two tones and a chirp, a low-pass filter and an instantaneous frequency."""

import numpy as np

rate, size = 512, 128
t = np.arange(0, 2, 1 / rate)
chirp = np.cos(2 * np.pi * (20 * t + 10 * t**2))
signal = np.sin(2 * np.pi * 100 * t) + 0.5 * np.sin(2 * np.pi * 180 * t) + chirp

frames = np.lib.stride_tricks.sliding_window_view(signal, size)[:: size // 2] * np.hanning(size)
power = np.mean(np.abs(np.fft.rfft(frames)) ** 2, axis=0)
peaks = np.fft.rfftfreq(size, 1 / rate)[np.argsort(power)[-2:]]

taps = np.sinc(0.3 * np.arange(-20, 21)) * np.kaiser(41, 6)
smooth = np.convolve(signal, taps / taps.sum(), mode="same")
analytic = np.fft.ifft(np.fft.fft(smooth) * 2 * np.heaviside(np.fft.fftfreq(len(t)), 0.5))
frequency = np.diff(np.unwrap(np.angle(analytic))) * rate / (2 * np.pi)
lag = np.argmax(np.correlate(np.roll(smooth, 7), smooth, "full")) - (len(t) - 1)
results = 10 * np.log10(power + 1e-6), peaks, frequency[100:-100], lag
