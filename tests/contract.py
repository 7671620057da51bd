"""Holding one candidate to the contract on one case, with no timing."""

from amdtune.cache import Trial
from amdtune.choice import is_accurate
from amdtune.ops import OPS, default_tolerance, describe
from amdtune.tuning.conform import WrongResult, conformed
from amdtune.tuning.samples import Sample, random_args
from amdtune.tuning.watch import Watch


def has_triton_kernel(case):
    if case.op.startswith("conv_transpose"):
        return case.name not in ("gaps_between", "uneven")
    return not case.op.startswith(("conv_backward", "attention_backward", "int_mm"))


def sample_of(case, device):
    return Sample(OPS[case.op], random_args(OPS[case.op], case.specs, device), synthetic=True)


def verify(candidate, op, sample):
    """Run a candidate that accepts the sample. Raises WrongResult, or whatever the candidate raises."""
    kernel = conformed(built := candidate.build(sample.result, *sample.args), sample.result)
    sample.poison_free_memory()
    with Watch():
        out = kernel(*sample.args)
    trial = Trial(*candidate.identity, checks=(sample.check(out), *sample.check_statistics(OPS[op], built)))
    if not is_accurate(trial, [default_tolerance(describe(OPS[op], sample.args), sample.result)]):
        raise WrongResult(f"its error of {trial.error:.2g} is out of tolerance")
    return trial
