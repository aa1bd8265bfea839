from toy import tools
from toy.settings import FitSettings
from toy.shared import normalise

ENCODER_KINDS = {"small": 1}


def fit(job, settings: FitSettings):
    job.log.info("fitting")
    return normalise([settings.doubled_rate(), ENCODER_KINDS["small"]])


def score(job):
    from toy.shared import EPSILON

    return EPSILON


def roll_out(job):
    return vars(tools)
