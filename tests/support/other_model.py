"""A working sampler and model that are not the starter's."""

from flcs_shared.sampler import FieldSampler, load_sampler


def other_sampler():
    arrays = load_sampler(None).arrays
    classes = arrays["flag_classes"].copy()
    classes[0] = classes[0] - 1 if classes[0] else 1
    return FieldSampler(arrays | {"flag_classes": classes})


def other_model():
    from flcs_model.field import FieldModel
    from flcs_model.model import load_model

    return FieldModel(other_sampler(), load_model(None).decoder)
