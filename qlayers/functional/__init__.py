"""The functions behind the layers. Each takes any number of leading batch axes; vectors are rows."""

from qlayers.functional.composite import entangle, tensor_product
from qlayers.functional.kets import polar, superpose, unit
from qlayers.functional.masking import masked_max, masked_softmax
from qlayers.functional.measuring import measure
from qlayers.functional.mixing import mix

__all__ = ["entangle", "masked_max", "masked_softmax", "measure", "mix", "polar", "superpose", "tensor_product", "unit"]
