"""A working sampler and model that are not the starter's."""

from flcs_shared.sampler import Sampler, load_sampler


def other_sampler():
    arrays = load_sampler(None).arrays
    classes = arrays["flag_classes"].copy()
    classes[0] = classes[0] - 1 if classes[0] else 1
    return Sampler(arrays | {"flag_classes": classes})


def other_model():
    from flcs_model.model import Model, load_model

    return Model(other_sampler(), load_model(None).decoder)
