from flcs_model.model import Model, load_model
from flcs_shared.sampler import Sampler


def other_model():
    """A working model whose sampler is not the starter's."""
    starter = load_model(None)
    classes = starter.sampler.arrays["flag_classes"].copy()
    classes[0] = classes[0] - 1 if classes[0] else 1
    return Model(Sampler(starter.sampler.arrays | {"flag_classes": classes}), starter.decoder)
