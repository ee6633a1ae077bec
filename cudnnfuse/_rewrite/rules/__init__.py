"""The table of all rules. Each stage is one sweep over the graph."""

from ..ir import ops
from . import (
    biases,
    casts,
    concatenations,
    convolution_outputs,
    convolutions,
    dense,
    depthwise,
    epilogues,
    excitation,
    expressions,
    frozen,
    loads,
    moments,
    norms,
    outputs,
    padding,
    parameters,
    pools,
    renamed_axes,
    resizing,
    sample_norms,
    scales,
    skips,
    streaming,
)
from .driver import Needs, Rule, Stage

_KERNELS, _NO_POLICY = Needs.KERNELS, Needs.NO_POLICY
_GROUPED = Needs.GROUPED_CASTS
_BOTH = _KERNELS | _NO_POLICY

NORM_STAGES = (
    Stage("views", [Rule("renamed axes", ops.TorchNorm, renamed_axes.sink_view, _NO_POLICY)]),
    # Backwards, or `(x - mean) * scale + bias` would be matched without its bias.
    Stage(
        "written-out norms",
        [Rule("written-out norm", ops.Pointwise, frozen.fuse_written_out_norm)],
        runs_backwards=True,
    ),
    Stage(
        "norms",
        [
            Rule("batch norm", ops.TorchNorm, norms.fuse_batch_norm),
            Rule("group or instance norm", ops.TorchNorm, norms.fuse_sample_norm, _KERNELS),
            Rule("casts around a norm", ops.Normalize, sample_norms.drop_casts),
            Rule("neutral operand", ops.Pointwise, norms.drop_neutral_step),
            Rule("idle dropout", ops.IdleDropout, norms.drop_idle_dropout),
        ],
    ),
    Stage(
        "scales",
        [
            Rule("drop-path", ops.Normalize, scales.fuse_sample_scale, _KERNELS),
            Rule("layer scale", ops.Normalize, parameters.fold_affine_step),
            Rule("layer scale in fp32", ops.Normalize, expressions.fuse_promoting_scale, _BOTH),
            Rule("expression", ops.NormExpression, expressions.extend),
        ],
    ),
    # Backwards, as the later of two norms that meet in an add has no norm to be moved past.
    Stage(
        "epilogues",
        [
            Rule("residual", ops.Normalize, epilogues.fuse_residual),
            Rule("activation", ops.Normalize, epilogues.fuse_activation),
            Rule("max-pool", ops.Normalize, epilogues.fuse_max_pool),
            Rule("PReLU", ops.Normalize, epilogues.fuse_prelu, _KERNELS),
        ],
        runs_backwards=True,
    ),
    # Only the adds that are left. As another norm's residual, an add lets an activation follow.
    Stage(
        "adds after the activation",
        [Rule("add after the activation", ops.Normalize, epilogues.fuse_post_add, _KERNELS)],
        runs_backwards=True,
    ),
    Stage("ends of patterns", [Rule("end of the pattern", ops.NormOp, epilogues.note_stop)]),
)
"""Each norm takes in what follows it. Capture and replay then choose where to cut the graph."""

NEIGHBOUR_STAGES = (
    Stage(
        "parameters",
        [
            Rule("16-bit group norm", ops.Normalize, sample_norms.keep_narrow),
            Rule("shift before the norm", ops.Normalize, sample_norms.take_shifts, _NO_POLICY),
            Rule("convolution's bias", ops.FusedNorm, parameters.fold_bias, _NO_POLICY),
            Rule("bias and activation", ops.Convolution, biases.fuse_bias_and_activation, _BOTH),
            Rule("bias and activation", ops.Add, biases.fuse_bias_and_activation, _BOTH),
            Rule("grouped casts", ops.Output, casts.group_casts, _GROUPED | Needs.REPLAY),
            Rule("grouped conversions", ops.Output, casts.group_conversions, _GROUPED | _NO_POLICY),
        ],
    ),
    Stage("dense blocks", [Rule("dense block", ops.Output, dense.fuse_dense_blocks, _BOTH)]),
    Stage(
        "squeeze-and-excitation",
        [
            Rule("norm and maximum", ops.Normalize, pools.fuse_norm_and_max, _BOTH),
            Rule("squeeze-and-excitation", ops.Normalize, excitation.fuse_squeeze, _BOTH),
            Rule("drop-path", ops.Excite, excitation.fuse_sample_scale),
            Rule("residual", ops.Excite, excitation.fuse_residual),
            Rule("activation", ops.Excite, excitation.fuse_activation),
            Rule("end of the pattern", ops.Excite, epilogues.note_stop),
        ],
    ),
    Stage(
        "convolutions",
        [
            Rule("stem", ops.Convolution, convolutions.fuse_stem, _NO_POLICY),
            Rule("depthwise convolution", ops.Convolution, depthwise.fuse_depthwise, _BOTH),
            Rule("norm in the load", ops.Depthwise, depthwise.load_norm),
            Rule("activation in the load", ops.Depthwise, depthwise.load_activation),
            Rule("lateral", ops.Add, convolutions.fuse_lateral, _NO_POLICY),
            Rule("convolution and norm", ops.Normalize, convolutions.fuse_with_norm, _NO_POLICY),
            Rule("written-out norm", ops.Normalize, frozen.finish_written_out_norm, _NO_POLICY),
        ],
    ),
    # Backwards, so that a sum takes in all the terms that it can.
    Stage(
        "sums and concatenations",
        [
            Rule("upsample and add", ops.Pointwise, resizing.fuse_upsample_add, _BOTH),
            Rule("concatenation", ops.Cat, concatenations.fuse_cat, _KERNELS),
        ],
        runs_backwards=True,
    ),
    Stage(
        "outputs",
        [
            Rule("outputs", ops.ConvNorm, convolution_outputs.assign_outputs),
            Rule("add into a concatenation", ops.Add, skips.add_into_concatenation, _BOTH),
            Rule(
                "bias into a concatenation", ops.Convolution, skips.bias_into_concatenation, _BOTH
            ),
            Rule("activation before", ops.Normalize, epilogues.fuse_activation_before, _KERNELS),
            Rule("an output for each reader", ops.Normalize, outputs.split_outputs, _KERNELS),
            Rule("add before the norm", ops.Normalize, outputs.fuse_add_before, _KERNELS),
            Rule("biases of the sum", ops.Normalize, sample_norms.take_biases_of_sum, _NO_POLICY),
            Rule("two gradients", ops.Normalize, outputs.give_two_aliases),
            Rule("excitation into a concatenation", ops.Excite, outputs.excite_into_concatenation),
            Rule("two gradients", ops.Excite, outputs.give_two_aliases),
            Rule("concatenation", ops.Concatenate, concatenations.finish),
        ],
    ),
    # Only now is it known which norms have taken in nothing but an activation.
    Stage(
        "plain norms",
        [
            Rule("the next norm's sums", ops.Depthwise, moments.from_depthwise),
            Rule("norm in the load", ops.Convolution, loads.load_norm, _BOTH),
            Rule("excitation in the load", ops.Convolution, loads.load_excitation, _BOTH),
            Rule("the next norm's sums", ops.NormConv, moments.from_fused_load),
            Rule("the next norm's sums", ops.Excite, moments.from_fused_load),
            Rule("the next norm's sums", ops.Convolution, moments.from_bare_convolution, _BOTH),
            Rule("padded channels", ops.Normalize, padding.pad_channels, _BOTH),
            Rule("padded groups", ops.Convolution, padding.pad_groups, _BOTH),
        ],
    ),
    Stage(
        "streaming ops",
        [
            Rule("gated activation", ops.Pointwise, streaming.fuse_gated_activation, _BOTH),
            Rule("global average pool", ops.Unary, pools.fuse_global_average_pool, _BOTH),
            Rule("average pool", ops.AveragePool, pools.fuse_average_pool, _BOTH),
            Rule("global maximum", ops.Unary, pools.fuse_global_max, _BOTH),
            Rule("max-pool", ops.MaxPool, pools.fuse_max_pool, _BOTH),
            Rule("upsampling", ops.Upsample, resizing.fuse_lone_upsampling, _BOTH),
            Rule("upsampling", ops.Interpolate, resizing.fuse_lone_upsampling, _BOTH),
            Rule("upsampling", ops.Interpolate, resizing.fuse_channels_first_interpolation, _BOTH),
            Rule("padding", ops.Pad, resizing.fuse_pad, _BOTH),
            Rule("residual and biases", ops.Add, biases.fuse_residual_add, _BOTH),
            # The norm after the activation may have become an op that cannot apply it.
            Rule("bias and activation", ops.Convolution, biases.fuse_bias_and_activation, _BOTH),
            Rule("sequences", ops.Cat, concatenations.keep_channels_last),
        ],
    ),
    Stage(
        "lone convolutions",
        [
            Rule("bias in the copy-out", ops.Convolution, convolutions.bias_in_copy, Needs.REPLAY),
            Rule("conversion in the copy-out", ops.Convert, casts.convert_in_copy, Needs.REPLAY),
            Rule("lone bias", ops.Convolution, biases.fuse_lone_bias, _BOTH),
            Rule("lone convolution", ops.Convolution, convolutions.replace_lone, _NO_POLICY),
            Rule("cuDNN's plans", ops.Convolution, convolutions.offer_plans, _NO_POLICY),
        ],
    ),
    # It comes last, so that no other rule needs to know of a norm's proxies.
    Stage("gradients", [Rule("the next norm's gradient", ops.Depthwise, depthwise.take_gradient)]),
)
"""The norms combine with their other neighbours, and streaming ops take what is left."""
