# A MIGraphX program, as `migraphx-driver` reads it: it is given `migraphx`, and leaves `p` behind.
# ruff: noqa: F821
import numpy as np

p = migraphx.program()
main = p.get_main_module()
images = main.add_parameter("images", migraphx.shape(lens=[8, 3, 50, 50]))
filters = main.add_literal(np.random.default_rng(0).standard_normal((16, 3, 3, 3), np.float32))
main.add_return([main.add_instruction(migraphx.op("convolution", padding=[1, 2]), [images, filters])])
