"""Holding one candidate to the contract on one case, with no timing."""

from amdtune.backends.torch.conv_backward import why_not_forward
from amdtune.cache import Trial
from amdtune.choice import is_accurate
from amdtune.ops import OPS, Call, Tolerance, default_tolerance, describe
from amdtune.tuning.conform import WrongResult, conformed
from amdtune.tuning.samples import Sample, random_args
from amdtune.tuning.stock import result_if_valid
from amdtune.tuning.watch import Watch


def has_triton_kernel(case):
    if case.op.startswith("conv_transpose"):
        return case.name not in ("gaps_between", "uneven")
    if case.op == "conv_backward_input":  # `library_channels_last` is only copies around torch's operator
        return not why_not_forward(*case.specs)
    return case.op not in ("conv_backward_weight", "attention_backward", "int_mm")


def sample_of(case, device):
    op, result = OPS[case.op], None
    if op.stock_may_lack_it:
        result = result_if_valid(Call(case.op, device.type, case.specs))
    return Sample(op, random_args(op, case.specs, device), True, result and (lambda *_: result))


def verify(candidate, op, sample):
    """Run a candidate that accepts the sample. Raises WrongResult, or whatever the candidate raises."""
    kernel = conformed(built := candidate.build(sample.result, *sample.args), sample.result)
    sample.poison_free_memory()
    with Watch():
        out = kernel(*sample.args)
    trial = Trial(*candidate.identity, checks=(sample.check(out), *sample.check_statistics(OPS[op], built)))
    usual = default_tolerance(describe(OPS[op], sample.args), sample.result)
    if not is_accurate(trial, [Tolerance(candidate.rough_rtol) if candidate.rough_rtol else usual]):
        raise WrongResult(f"its error of {trial.error:.2g} is out of tolerance")
    return trial
