"""A preload: MNN seems to have a GPU backend, which leaves binary operators to the CPU.

As in `Pipeline::_createExecutions`, nothing announces that. Only a result's host pointer shows where it lies,
and `Tensor.getHost` raises for a null one.
"""

import MNN

Real = MNN.Interpreter


class OnDevice:
    def getHost(self):
        raise ValueError("PyCapsule_New called with null pointer")


class Interpreter:
    def __init__(self, path):
        self.real = Real(path)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def runSessionWithCallBackInfo(self, session, before, after):
        def placed(results, operator):
            return after(results if operator.getType() == "BinaryOp" else [OnDevice()], operator)

        return self.real.runSessionWithCallBackInfo(session, before, placed)


MNN.Interpreter = Interpreter
