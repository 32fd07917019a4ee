"""What is known of standard operators for which the reference has no kernel."""

from ...._program.operators import Tag
from .registry import unclaimed

unclaimed("Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike", tags=Tag.RANDOM)
unclaimed("Bernoulli", tags=Tag.RANDOM, restricted=("input",))
unclaimed("MaxRoiPool", tags=Tag.RIGID)
