"""This package defines every operator. Routes, commands, steps and functions all follow from the table here."""

from typing import Generic

from . import arithmetic
from .averages import AdaptiveAvgPool, AdaptiveAvgPoolBackward, AvgPool, AvgPoolBackward
from .call import Call, Operator
from .depthwise_conv import DepthwiseConv, DepthwiseConvBackward
from .deviations import StdPool
from .extremes import AdaptiveMaxPool, AdaptiveMaxPoolBackward, MaxPool, MaxPoolBackward, MinPool, MinPoolBackward
from .functions import FunctionMaker, No, One, Submit, Three, Two, Yes
from .gaussians import Gaussian
from .max_unpool import MaxUnpool, MaxUnpoolBackward
from .ranks import MedianPool, ModePool, QuantilePool


class Operators(Generic[One, Two, Three]):
    """This class has a function for each operator, which hands its calls to `submit`."""

    def __init__(self, submit: Submit) -> None:
        make = FunctionMaker[One, Two, Three](submit)
        self.max_pool1d, self.max_pool2d, self.max_pool3d = make.optional_indices(
            MaxPool[No], MaxPool[Yes], MaxPool[bool]
        )
        self.max_unpool1d, self.max_unpool2d, self.max_unpool3d = make.one_result(MaxUnpool)
        self.depthwise_conv1d, self.depthwise_conv2d, self.depthwise_conv3d = make.one_result(DepthwiseConv)
        self.avg_pool1d, self.avg_pool2d, self.avg_pool3d = make.one_result(AvgPool)
        self.min_pool1d, self.min_pool2d, self.min_pool3d = make.optional_indices(
            MinPool[No], MinPool[Yes], MinPool[bool]
        )
        self.adaptive_max_pool1d, self.adaptive_max_pool2d, self.adaptive_max_pool3d = make.optional_indices(
            AdaptiveMaxPool[No], AdaptiveMaxPool[Yes], AdaptiveMaxPool[bool]
        )
        self.adaptive_avg_pool1d, self.adaptive_avg_pool2d, self.adaptive_avg_pool3d = make.one_result(AdaptiveAvgPool)
        self.median_pool1d, self.median_pool2d, self.median_pool3d = make.one_result(MedianPool)
        self.mode_pool1d, self.mode_pool2d, self.mode_pool3d = make.one_result(ModePool)
        self.quantile_pool1d, self.quantile_pool2d, self.quantile_pool3d = make.one_result(QuantilePool)
        self.std_pool1d, self.std_pool2d, self.std_pool3d = make.one_result(StdPool)
        self.gaussian1d, self.gaussian2d, self.gaussian3d = make.one_result(Gaussian)
        self.max_pool1d_backward, self.max_pool2d_backward, self.max_pool3d_backward = make.one_result(MaxPoolBackward)
        self.max_unpool1d_backward, self.max_unpool2d_backward, self.max_unpool3d_backward = make.one_result(
            MaxUnpoolBackward
        )
        self.depthwise_conv1d_backward, self.depthwise_conv2d_backward, self.depthwise_conv3d_backward = (
            make.three_results(DepthwiseConvBackward)
        )
        self.avg_pool1d_backward, self.avg_pool2d_backward, self.avg_pool3d_backward = make.one_result(AvgPoolBackward)
        self.min_pool1d_backward, self.min_pool2d_backward, self.min_pool3d_backward = make.one_result(MinPoolBackward)
        (self.adaptive_max_pool1d_backward, self.adaptive_max_pool2d_backward, self.adaptive_max_pool3d_backward) = (
            make.one_result(AdaptiveMaxPoolBackward)
        )
        (self.adaptive_avg_pool1d_backward, self.adaptive_avg_pool2d_backward, self.adaptive_avg_pool3d_backward) = (
            make.one_result(AdaptiveAvgPoolBackward)
        )


def _listed() -> dict[str, Operator]:
    functions = vars(Operators(lambda operator, call: None)).values()
    return {function._operator.name: function._operator for function in functions}


OPERATORS = _listed()  # The keys are the routes.
# These are the steps that have no routes, and with the operators they are all that a pipeline takes. The keys are `op`.
ARITHMETIC_STEPS = {definition.route: Operator(definition, 0) for definition in arithmetic.DEFINITIONS}
STEPS = OPERATORS | ARITHMETIC_STEPS

__all__ = ["ARITHMETIC_STEPS", "OPERATORS", "STEPS", "Call", "Operator", "Operators"]
