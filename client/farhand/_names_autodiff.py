"""The public names for derivatives and variables."""

from farhand import optim
from farhand._autodiff.checks import check_gradients
from farhand._autodiff.custom import custom_gradient, stop_gradient
from farhand._autodiff.forward import ForwardAccumulator
from farhand._autodiff.functional import grad, jvp, value_and_grad, vjp
from farhand._autodiff.tape import GradientTape
from farhand._sparse import SparseGradient
from farhand._variable import Variable

__all__ = [
    "ForwardAccumulator",
    "GradientTape",
    "SparseGradient",
    "Variable",
    "check_gradients",
    "custom_gradient",
    "grad",
    "jvp",
    "optim",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
