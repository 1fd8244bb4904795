"""fp32's `exp`, `log`, `pow`, `tanh` and `atan2` from simpler operations. libm takes one lane at a time.

Each is a Taylor series on a short range, cut where the next term is below fp32's last bit. `pow` also has the
error of its logarithm, times the exponent. They use four operations that only the CPU has:

- `copysign`, and `power_of_two` of a whole number from -126 to 127;
- `exponent` and `fraction` of a positive normal number, with the fraction from 1 up to 2.
"""

import functools
import math
from collections.abc import Callable, Sequence

from gradkit.kernels.tracing.terms import Term, apply, constant, equal, floor, fma, maximum, minimum, where

_LN2 = math.log(2)
_LN2_HEAD = 355 / 512  # so short that its product with any exponent is exact

_copysign, _power_of_two = (functools.partial(apply, name) for name in ("copysign", "power_of_two"))


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    *lower, highest = coefficients
    return functools.reduce(lambda total, each: fma(total, x, each), reversed(lower), constant(highest))


def _split_exp(x: Term) -> tuple[Term, Term]:
    """A whole `k` and a small `rest`, such that `exp(x)` is `2 ** k * (1 + rest)`."""
    k = floor(fma(x, 1 / _LN2, 0.5))
    r = fma(k, _LN2_HEAD - _LN2, fma(k, -_LN2_HEAD, x))
    return k, fma(r * r, _polynomial(r, [1 / math.factorial(n) for n in range(2, 8)]), r)


def exp(x: Term) -> Term:
    k, rest = _split_exp(minimum(maximum(x, -105), 89))
    half = floor(k * 0.5)  # in two factors, the power reaches denormal numbers and inf
    return (rest + 1) * _power_of_two(half) * _power_of_two(k - half)


def log(x: Term) -> Term:
    is_denormal = x < 2.0**-126
    normal = where(is_denormal, x * 2.0**24, x)
    fraction = apply("fraction", normal)
    is_high = fraction > math.sqrt(2)
    fraction = where(is_high, fraction * 0.5, fraction)
    k = apply("exponent", normal) + is_high - where(is_denormal, 24, 0)
    s = (fraction - 1) / (fraction + 1)
    finite = fma(k, _LN2, s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(5)]))
    return where(x > 0, where(x < math.inf, finite, x), where(equal(x, 0), -math.inf, math.nan))


def pow(x: Term, y: Term) -> Term:
    magnitude = exp(where(equal(abs(x), 1), where(equal(y, y), 0, y), y * log(abs(x))))
    is_whole, is_even = equal(floor(y), y), equal(floor(y * 0.5) * 2, y)
    of_negative = where(x > -math.inf, math.nan, magnitude)
    signed = where(is_even, magnitude, _copysign(magnitude, x))
    result = where(is_whole, signed, where(x < 0, of_negative, magnitude))
    return where(equal(y, 0), 1, where(equal(x, 1), 1, result))


def tanh(x: Term) -> Term:
    k, rest = _split_exp(minimum(abs(x), 10) * 2)
    less_one = fma(_power_of_two(k), rest, _power_of_two(k) - 1)
    return _copysign(less_one / (less_one + 2), x)


def atan2(y: Term, x: Term) -> Term:
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    ratio = where(equal(low, high), low > 0, low / high)  # two zeros give 0, and two infs 1
    is_far = ratio > math.tan(math.pi / 8)
    t = where(is_far, (ratio - 1) / (ratio + 1), ratio)
    series = _polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(9)])
    angle = fma(t, series, where(is_far, math.pi / 4, 0))
    angle = where(abs(y) > abs(x), -angle + math.pi / 2, angle)
    return _copysign(where(_copysign(1, x) < 0, -angle + math.pi, angle), y)


SERIES: dict[str, Callable[..., Term]] = {each.__name__: each for each in (exp, log, pow, tanh, atan2)}
