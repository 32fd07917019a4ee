"""A preload: MNN drops the last element of a result of 7, and gives a second call of 5 the first's result."""

import MNN

load = MNN.nn.load_module_from_file


class Faulty:
    def __init__(self, *arguments, **keywords):
        self.module, self.first = load(*arguments, **keywords), None
        self.get_info = self.module.get_info

    def forward(self, operands):
        results = self.module.forward(operands)
        if results and results[0].shape == [7]:
            return [results[0] * MNN.expr.const([1.0] * 6 + [0.0], [7])]
        if results and results[0].shape == [5]:
            self.first = self.first or [MNN.expr.const(results[0].read().copy(), [5])]
            return self.first
        return results


MNN.nn.load_module_from_file = Faulty
