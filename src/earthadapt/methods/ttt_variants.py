"""`ttt_fast`, `ttt_tuned` and `ttt_input`, which are not the paper's."""

from dataclasses import replace

from earthadapt.adaptation.fast import FastUpdate
from earthadapt.adaptation.step_count import choose_steps_and_size
from earthadapt.methods.interface import Context, Predictor
from earthadapt.methods.joint import JointModel
from earthadapt.methods.settings import FastTttSettings, TttVariantSettings, TunedTttSettings
from earthadapt.methods.ttt import Adapter


def fast_predictor(settings: FastTttSettings, context: Context) -> Predictor:
    return _fast_adapter(settings, context).validated()


def tuned_predictor(settings: TunedTttSettings, context: Context) -> Predictor:
    adapter, region = _fast_adapter(settings, context), context.data.tuning
    assert region is not None  # the study is refused without one
    sizes = [settings.step_size * factor for factor in settings.step_factors]
    losses = {size: adapter.losses_by_step(region, size, f"{size:g} tuning") for size in sizes}
    steps, size = choose_steps_and_size(losses, settings.min_steps)
    context.job.say(f"the tuning region chose {steps} of {settings.max_steps} steps of {size:g}")
    predictor = adapter.predictor(steps, size)
    return replace(predictor, notes=predictor.notes | {"chosen_step_size": size})


def input_predictor(settings: TttVariantSettings, context: Context) -> Predictor:
    joint = JointModel(context)
    return Adapter(
        joint, settings, context, settings.batching, only=joint.encoder.inputs
    ).validated()


def _fast_adapter(settings: FastTttSettings, context: Context) -> Adapter:
    joint, val = JointModel(context), context.data.val
    adapter = Adapter(joint, settings, context, settings.batching)
    batches, wanted = adapter.batches(val), settings.calibration_batches
    # Neighbouring batches are alike, so those that calibrate are spread over all.
    loaded = (joint.load(val, each) for each in batches[:: max(1, len(batches) // wanted)][:wanted])
    examples = ((inputs, adapter.used(targets)) for inputs, targets in loaded)
    return replace(adapter, update=FastUpdate.calibrated(joint.encoder, joint.decoder, examples))
